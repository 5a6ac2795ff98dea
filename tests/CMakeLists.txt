find_package(GTest REQUIRED)

set(ACCEL_SUITES "" CACHE STRING "Build only the test suites whose name matches this expression")
set(ACCEL_TEST_SECONDS "" CACHE STRING "A time limit for each test, in place of its own")

# To optimise the tests takes minutes, and gains seconds. The library under test stays optimised.
if(CMAKE_BUILD_TYPE STREQUAL Release)
  add_compile_options(-O0)
  accel_add_precompiled_header(accel_tests_precompiled_header)
endif()

# g++ takes `if (...) EXPECT_TRUE(...);` for a dangling else. clang still finds real ones.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-dangling-else>)

add_library(accel_test_support OBJECT
  support/checks.cpp support/faulty_disk.cpp support/trainer.cpp support/training.cpp)
accel_compile_with_libtorch(accel_test_support)
accel_group_by_folder(accel_test_support)
target_include_directories(accel_test_support PUBLIC . ../src)
target_link_libraries(accel_test_support PUBLIC accel::accel GTest::gmock)

# One program holds all tests, and each ctest runs those of one source file.
accel_add_program(accel_tests accel_tests main.cpp
  support/command.cpp support/divided.cpp support/hosts.cpp support/untouched.cpp
  support/gpu/host_memory.cpp support/gpu/kernels.cpp support/gpu/late_backend.cpp support/gpu/simulated_gpu.cpp
  support/gpu/recording.cpp support/gpu/timeline.cpp)
target_link_libraries(accel_tests PRIVATE accel_test_support nlohmann_json::nlohmann_json
  $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>)
add_dependencies(accel_tests accel_cli accel_self_test)
target_compile_definitions(accel_tests PRIVATE
  ACCEL_COMMAND="$<TARGET_FILE:accel_cli>" PROJECT_FOLDER="${PROJECT_SOURCE_DIR}"
  ACCEL_HAS_CURL=$<BOOL:${ACCEL_HAS_CURL}> ACCEL_HAS_MPI=$<BOOL:${ACCEL_HAS_MPI}>)

include(AddSuite.cmake)
add_test_program(checkpoint_program checkpoint/program.cpp)
file(GLOB_RECURSE lists CONFIGURE_DEPENDS suites.cmake)
foreach(list IN LISTS lists)
  include("${list}")
endforeach()
accel_group_by_folder(accel_tests)

add_subdirectory(docs)
add_subdirectory(fuzz)

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  set(ACCEL_TEST_SECONDS 1500)
endif()
if(ACCEL_TEST_SECONDS)
  get_directory_property(all_tests TESTS)
  set_tests_properties(${all_tests} PROPERTIES TIMEOUT ${ACCEL_TEST_SECONDS})
endif()
