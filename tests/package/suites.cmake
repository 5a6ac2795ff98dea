foreach(route packaged fetched)
  add_test(NAME package/${route} COMMAND ${CMAKE_COMMAND} -DROUTE=${route}
    "-DBUILD=${PROJECT_BINARY_DIR}" "-DGENERATOR=${CMAKE_GENERATOR}"
    "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DOPTIONS=-DLibTorch_ROOT_DIR=${LibTorch_ROOT_DIR}"
    -P "${CMAKE_CURRENT_LIST_DIR}/check.cmake")
  set_tests_properties(package/${route} PROPERTIES TIMEOUT 1200)
endforeach()
# CI takes this route with the cuda toolchain, so that one build checks both.
set_tests_properties(package/fetched PROPERTIES PROCESSORS 2 LABELS slow)
