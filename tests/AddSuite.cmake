# How each folder's suites.cmake registers its test files with ctest.

function(add_skipped_test name need)
  add_test(NAME ${name} COMMAND sh -c "echo This build lacks ${need}.; exit 77")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS "${ARGN}")
endfunction()

# Adds a program that suites start as a job.
function(add_test_program target)
  accel_add_program(${target} ${target} ${ARGN})
  target_link_libraries(${target} PRIVATE accel_test_support)
endfunction()

# add_runs(NAME COMMAND args... [RANKS n...] [SLOW_RANKS n...] [LABELS label...])
function(add_runs name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;RANKS;SLOW_RANKS;LABELS")
  set(run NAME ${name} COMMAND accel_tests ${arg_COMMAND} LABELS ${arg_LABELS})
  if(arg_RANKS)
    accel_add_test(${run} RANKS ${arg_RANKS})
  endif()
  if(arg_SLOW_RANKS)
    accel_add_test(${run} slow RANKS ${arg_SLOW_RANKS})
  endif()
endfunction()

# add_suite(NAME ...) compiles NAME_test.cpp. Without rank counts, it runs as one plain process.
#
#   RANKS n...       Run it as a job of each size.
#   SLOW_RANKS n...  Likewise, with the label `slow`, which `./dev test` runs only under RUN_SLOW=1.
#   LAUNCHES         It starts jobs itself, so it takes two cores.
#   ON_GPUS          Run it also on GPUs, real and simulated.
#   ON_REAL_GPUS     Likewise, but not on simulated ones, which lack its kernels or are too slow.
#   NEEDS_MPI        Show it as skipped in a build without MPI.
#   USES target...   Programs that it starts. The macro TARGET, in capitals, is each one's path.
#   LABELS label...
function(add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "LAUNCHES;ON_GPUS;ON_REAL_GPUS;NEEDS_MPI" "" "RANKS;SLOW_RANKS;USES;LABELS")
  if(NOT name MATCHES "${ACCEL_SUITES}")
    return()
  elseif(arg_NEEDS_MPI AND NOT ACCEL_HAS_MPI)
    add_skipped_test(${name} MPI)
    return()
  endif()
  foreach(program IN LISTS arg_USES)
    if(NOT TARGET ${program})
      add_skipped_test(${name} ${program})
      return()
    endif()
  endforeach()

  set(file ${name}_test.cpp)
  target_sources(accel_tests PRIVATE ${file})
  foreach(program IN LISTS arg_USES)
    string(TOUPPER ${program} macro)
    add_dependencies(accel_tests ${program})
    target_compile_definitions(accel_tests PRIVATE ${macro}="$<TARGET_FILE:${program}>")
  endforeach()

  if(arg_RANKS OR arg_SLOW_RANKS)
    add_runs(${name} COMMAND ${file}
      RANKS ${arg_RANKS} SLOW_RANKS ${arg_SLOW_RANKS} LABELS ${arg_LABELS})
  elseif(NOT arg_ON_GPUS AND NOT arg_ON_REAL_GPUS)
    add_test(NAME ${name} COMMAND accel_tests ${file})
    set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}")
    if(arg_LAUNCHES)
      set_tests_properties(${name} PROPERTIES PROCESSORS 2)
    endif()
  endif()

  if(arg_ON_GPUS)
    add_runs(simulated_gpus/${name} COMMAND ${file} --on=simulated_gpus RANKS 2 LABELS simulated_gpu)
  elseif(NOT arg_ON_REAL_GPUS)
    return()
  endif()
  if(ACCEL_HAS_CUDA)
    set(ranks 2)
    if(1 IN_LIST arg_RANKS OR 1 IN_LIST arg_SLOW_RANKS OR NOT arg_RANKS)
      list(PREPEND ranks 1)
    endif()
    add_runs(one_gpu/${name} COMMAND ${file} --on=one_gpu RANKS ${ranks} LABELS gpu)
    add_runs(one_gpu_with_nccl/${name} COMMAND ${file} --on=one_gpu_with_nccl RANKS 2 LABELS gpu)
    add_runs(gpus/${name} COMMAND ${file} --on=gpus RANKS 2 4 LABELS multi_gpu)
    # To connect and close NCCL takes about a second, and a suite does that hundreds of times.
    set_tests_properties(one_gpu_with_nccl/${name}/2 gpus/${name}/2 gpus/${name}/4
      PROPERTIES TIMEOUT 1200)
  else()
    add_skipped_test(one_gpu/${name} CUDA gpu)
    add_skipped_test(gpus/${name} CUDA multi_gpu)
  endif()
endfunction()
