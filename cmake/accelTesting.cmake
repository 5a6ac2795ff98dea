# accel_add_test(NAME name COMMAND target-or-program [args...]
#                [RANKS n...] [CONFIG_FILE file] [TIMEOUT seconds] [LABELS label...])
#
# Registers the ctest `name/N` for each number of ranks (default 2). It fails if any rank fails or
# the time (default 300 s) runs out, and shows as skipped if the ranks exit with 77.
function(accel_add_test)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "NAME;CONFIG_FILE;TIMEOUT" "COMMAND;RANKS;LABELS")
  if(NOT arg_NAME OR NOT arg_COMMAND OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Usage: accel_add_test(NAME name COMMAND program [args...] [RANKS n...] "
                        "[CONFIG_FILE file] [TIMEOUT seconds] [LABELS label...])")
  endif()
  if(NOT arg_RANKS)
    set(arg_RANKS 2)
  endif()
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 300)
  endif()
  set(config --no_default_config)
  if(arg_CONFIG_FILE)
    get_filename_component(file "${arg_CONFIG_FILE}" ABSOLUTE)
    set(config --config_file "${file}")
  endif()
  list(POP_FRONT arg_COMMAND program)
  if(TARGET "${program}")
    set(program "$<TARGET_FILE:${program}>")
  endif()
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME "${arg_NAME}/${ranks}"
      COMMAND accel::cli launch ${config} --num_processes ${ranks} "${program}" ${arg_COMMAND})
    set_tests_properties("${arg_NAME}/${ranks}" PROPERTIES
      PROCESSORS ${ranks} TIMEOUT ${arg_TIMEOUT} SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}")
  endforeach()
endfunction()
