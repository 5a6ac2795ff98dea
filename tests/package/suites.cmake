foreach(route installed archive fetched)
  add_test(NAME package/${route} COMMAND ${CMAKE_COMMAND} -DROUTE=${route}
    "-DBUILD=${PROJECT_BINARY_DIR}" "-DGENERATOR=${CMAKE_GENERATOR}"
    "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DLIBTORCH=${LibTorch_ROOT_DIR}"
    -P "${CMAKE_CURRENT_LIST_DIR}/check.cmake")
  set_tests_properties(package/${route} PROPERTIES TIMEOUT 1200 SKIP_REGULAR_EXPRESSION "Skipped: ")
endforeach()
set_tests_properties(package/fetched PROPERTIES PROCESSORS 2)
