cmake_minimum_required(VERSION 3.25)
project(accel VERSION 0.1.0 DESCRIPTION "Distributed training for LibTorch" LANGUAGES CXX)

option(ACCEL_USE_CUDA "Train on GPUs, if LibTorch has CUDA and the toolkit is found" ON)
option(ACCEL_USE_MPI "Connect ranks through MPI, if it is found" ON)
option(ACCEL_USE_FORTRAN "Build the Fortran module, if a compiler is found" ${PROJECT_IS_TOP_LEVEL})
option(ACCEL_BUILD_TESTS "Build the tests (needs GoogleTest)" ${PROJECT_IS_TOP_LEVEL})
option(ACCEL_BUILD_EXAMPLES "Build the examples and benchmarks (needs zlib)" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON) # See accel_group_by_folder.
endif()
# Installed binaries find their dependencies where the build found them.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

include(GNUInstallDirs)
include(third_party/Dependencies.cmake)
include(cmake/CompileSettings.cmake)
include(cmake/accelTesting.cmake)

add_subdirectory(src)
include(cmake/Install.cmake)

if(ACCEL_BUILD_EXAMPLES)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
if(ACCEL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
