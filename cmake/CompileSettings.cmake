# Compiler settings for the project's own targets. None of them reaches a user's program.

function(accel_set_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow)
  # g++ 12 sees overlaps and overflows in std::string that are not there (GCC bug 105329).
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(${target} PRIVATE -Wno-restrict -Wno-stringop-overflow)
  endif()
  # g++ 13 sees them in std::vector, as in the vector<bool> of each autograd function.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION MATCHES "^13\\.")
    target_compile_options(${target} PRIVATE -Wno-array-bounds)
  endif()
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF)
  target_compile_features(${target} PRIVATE cxx_std_20)
endfunction()

# Parsing LibTorch's headers is most of a build, so targets share a precompiled header. That
# needs equal flags everywhere, which is why programs are compiled with -fPIC too.
function(_accel_match_precompiled_header target)
  accel_set_warnings(${target})
  target_compile_options(${target} PRIVATE -fPIC -pthread
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>") # Lets ccache keep it.
  target_link_libraries(${target} PRIVATE ${ACCEL_FMT})
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
endfunction()

file(CONFIGURE OUTPUT precompiled_header.cpp CONTENT "")
add_custom_target(accel_precompiled_headers)

# Makes the header that targets use from here on, in this folder and those below.
function(accel_add_precompiled_header name)
  add_library(${name} OBJECT "${PROJECT_BINARY_DIR}/precompiled_header.cpp")
  _accel_match_precompiled_header(${name})
  target_link_libraries(${name} PRIVATE accel::libtorch)
  target_precompile_headers(${name} PRIVATE <torch/torch.h> <fmt/format.h>)
  add_dependencies(accel_precompiled_headers ${name})
  set(ACCEL_PRECOMPILED_HEADER ${name} PARENT_SCOPE)
endfunction()
accel_add_precompiled_header(accel_precompiled_header)

function(accel_compile_with_libtorch target)
  _accel_match_precompiled_header(${target})
  target_precompile_headers(${target} REUSE_FROM ${ACCEL_PRECOMPILED_HEADER})
endfunction()

# Under CMAKE_UNITY_BUILD, each folder of a target is one translation unit. Most of a file's time
# goes into LibTorch's declarations, which a folder then pays for once.
function(accel_group_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "in/${folder}" group)
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${group})
  endforeach()
endfunction()

# Adds a program that uses accel, built as `output` in the current binary folder.
function(accel_add_program target output)
  add_executable(${target} ${ARGN})
  # fmt comes before the copy in LibTorch's wheel, as it does in the precompiled header.
  target_link_libraries(${target} PRIVATE ${ACCEL_FMT} accel::accel)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${output})
  accel_compile_with_libtorch(${target})
  accel_group_by_folder(${target})
endfunction()
