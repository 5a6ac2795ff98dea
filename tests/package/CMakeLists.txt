# A user's project. check.cmake builds it.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

if(ACCEL_REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(accel GIT_REPOSITORY "${ACCEL_REPOSITORY}" GIT_TAG main)
  FetchContent_MakeAvailable(accel)
else()
  find_package(accel REQUIRED)
endif()
add_executable(train train.cpp)
target_link_libraries(train PRIVATE accel::accel)

enable_testing()
accel_add_test(NAME train COMMAND train RANKS 1 2)
add_test(NAME self_test COMMAND accel::cli test --no_default_config)
