# libFuzzer targets for the readers of stored files, under ASan and UBSan. `./dev fuzz` runs them.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
get_target_property(sources accel_formats SOURCES)
list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/src/")

add_library(accel_fuzzed OBJECT EXCLUDE_FROM_ALL ${sources})
accel_set_warnings(accel_fuzzed)
target_include_directories(accel_fuzzed PUBLIC "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
target_compile_options(accel_fuzzed PUBLIC -O1 -g1 -fsanitize=fuzzer-no-link ${sanitizers})
target_compile_definitions(accel_fuzzed PUBLIC _GLIBCXX_ASSERTIONS)
target_link_options(accel_fuzzed PUBLIC -fsanitize=fuzzer ${sanitizers})
target_link_libraries(accel_fuzzed PUBLIC ${ACCEL_FMT} accel::libdeflate nlohmann_json::nlohmann_json)
# clang-tidy would check each file once for every target that compiles it.
set_target_properties(accel_fuzzed PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_custom_target(fuzzers)
foreach(reader safetensors torch_file pickles listings exported_archive exported_program)
  add_executable(fuzz_${reader} EXCLUDE_FROM_ALL readers.cpp)
  accel_set_warnings(fuzz_${reader})
  target_compile_definitions(fuzz_${reader} PRIVATE READER=${reader})
  target_link_libraries(fuzz_${reader} PRIVATE accel_fuzzed accel_core)
  add_dependencies(fuzzers fuzz_${reader})
endforeach()
