# Compiles the manual's C++ samples. Nothing links or runs them.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
list(APPEND pages "${PROJECT_SOURCE_DIR}/README.md")
add_custom_command(OUTPUT samples.cpp
  COMMAND ${CMAKE_COMMAND} "-DPAGES=${pages}" -DOUTPUT=samples.cpp
    -P "${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake"
  DEPENDS ${pages} extract.cmake VERBATIM)

if(ACCEL_HAS_MPI)
  add_library(doc_samples OBJECT samples.cpp)
  target_link_libraries(doc_samples PRIVATE ${ACCEL_FMT} accel::accel GTest::gtest MPI::MPI_CXX)
  target_include_directories(doc_samples PRIVATE .)
  accel_compile_with_libtorch(doc_samples)
  target_compile_options(doc_samples PRIVATE -Wno-shadow -Wno-unused)
endif()
