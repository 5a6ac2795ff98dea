find_package(GTest REQUIRED)

# One program holds all tests, and each ctest runs those of one source file.
set(one_process
  base/base
  checkpoint/faults
  checkpoint/formats
  config/reading
  config/resolve
  data/batch_plan
  optim/optim
  parallel/model/schedule
  parallel/plans
  parallel/unit_planner
  state/state
  torch_internals/internals
)
# These start jobs themselves.
set(launching
  checkpoint/jobs
  checkpoint/python
  cli/commands
  cli/estimate
  cli/launch
  cli/machines
  cli/store
  examples
  failures/failures
  gpt2
  testing/testing
  tracking/progress
  tracking/viewers
  training/python_peers
)
set(many_ranks
  checkpoint/commit
  checkpoint/model_files
  checkpoint/resume
  comm/communicator
  comm/operations
  data/loader
  data/source
  parallel/compression
  parallel/data_parallel
  parallel/deferred_init
  parallel/parity
  parallel/recomputation
  parallel/sharded_access
  parallel/sharded_training
  parallel/sharding_cost
  parallel/sync_batch_norm
  processes
  state/borrow
  training/accumulation
  training/batch_size_search
  training/checks
  training/join
  training/local_sgd
  training/optimizer
  training/precision
  training/scaler
)
# These also run on GPUs, real and simulated.
set(any_device
  checkpoint/resume
  comm/communicator
  device/device
  parallel/compression
  parallel/deferred_init
  parallel/model/pipeline
  parallel/model/tensor_parallel
  parallel/parity
  parallel/recomputation
  parallel/sharded_access
  parallel/sharded_training
  parallel/sync_batch_norm
  training/join
  training/precision
  training/scaler
)
set(need_mpi checkpoint/reshard cli/machines parallel/sharding_cost state/borrow)
if(NOT ACCEL_BUILD_EXAMPLES)
  list(REMOVE_ITEM launching examples gpt2)
endif()

function(add_skipped_test name need)
  add_test(NAME ${name} COMMAND sh -c "echo This build lacks ${need}.; exit 77")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS "${ARGN}")
endfunction()

set(tracking tracking/profile tracking/trackers)
set(sources ${one_process} ${launching} ${many_ranks} ${tracking} checkpoint/reshard device/device
  parallel/model/all_axes parallel/model/pipeline parallel/model/tensor_parallel)
if(NOT ACCEL_HAS_MPI)
  foreach(list sources launching many_ranks)
    list(REMOVE_ITEM ${list} ${need_mpi})
  endforeach()
  foreach(name IN LISTS need_mpi)
    add_skipped_test(${name} MPI)
  endforeach()
endif()

add_library(accel_test_support OBJECT
  support/checks.cpp support/faulty_disk.cpp support/trainer.cpp support/training.cpp)
accel_compile_with_libtorch(accel_test_support)
accel_group_by_folder(accel_test_support)
target_include_directories(accel_test_support PUBLIC . ../src)
target_link_libraries(accel_test_support PUBLIC accel::accel GTest::gmock)
accel_add_program(checkpoint_program checkpoint_program checkpoint/program.cpp)
target_link_libraries(checkpoint_program PRIVATE accel_test_support)
accel_add_program(failing_program failing_program failures/program.cpp)
target_link_libraries(failing_program PRIVATE accel_test_support)

list(TRANSFORM sources APPEND _test.cpp)
accel_add_program(accel_tests accel_tests main.cpp
  support/command.cpp support/divided.cpp support/hosts.cpp
  support/gpu/kernels.cpp support/gpu/late_backend.cpp support/gpu/simulated_gpu.cpp
  support/gpu/separate_hosts.cpp support/gpu/timeline.cpp ${sources})
target_link_libraries(accel_tests PRIVATE accel_test_support nlohmann_json::nlohmann_json
  $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>)
add_dependencies(accel_tests accel_cli accel_self_test checkpoint_program failing_program)
target_compile_definitions(accel_tests PRIVATE
  ACCEL_COMMAND="$<TARGET_FILE:accel_cli>" PROJECT_FOLDER="${PROJECT_SOURCE_DIR}"
  ACCEL_HAS_CURL=$<BOOL:${ACCEL_HAS_CURL}> ACCEL_HAS_MPI=$<BOOL:${ACCEL_HAS_MPI}>
  CHECKPOINT_PROGRAM="$<TARGET_FILE:checkpoint_program>"
  FAILING_PROGRAM="$<TARGET_FILE:failing_program>")
if(ACCEL_BUILD_EXAMPLES)
  add_dependencies(accel_tests gpt_example gpt2_example fashion_mnist_example parallel_gpt_example)
  target_compile_definitions(accel_tests PRIVATE
    GPT_EXAMPLE="$<TARGET_FILE:gpt_example>"
    GPT2_EXAMPLE="$<TARGET_FILE:gpt2_example>"
    PARALLEL_GPT_EXAMPLE="$<TARGET_FILE:parallel_gpt_example>"
    FASHION_MNIST_EXAMPLE="$<TARGET_FILE:fashion_mnist_example>")
  if(ACCEL_HAS_MPI)
    add_dependencies(accel_tests surrogate_example)
    target_compile_definitions(accel_tests PRIVATE
      SURROGATE_EXAMPLE="$<TARGET_FILE:surrogate_example>")
  endif()
endif()

foreach(name IN LISTS one_process launching)
  add_test(NAME ${name} COMMAND accel_tests ${name}_test.cpp)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()
set_tests_properties(${launching} PROPERTIES PROCESSORS 2)
target_sources(accel_tests PRIVATE ../src/cli/failure_mark.cpp)
foreach(name IN LISTS many_ranks)
  accel_add_test(NAME ${name} COMMAND accel_tests ${name}_test.cpp RANKS 1 2 3 4)
endforeach()

foreach(name IN LISTS tracking)
  accel_add_test(NAME ${name} COMMAND accel_tests ${name}_test.cpp RANKS 1 2 LABELS trackers)
endforeach()
set_tests_properties(tracking/progress tracking/viewers PROPERTIES LABELS trackers)
if(ACCEL_BUILD_EXAMPLES)
  set_tests_properties(gpt2 PROPERTIES LABELS gpt2)
endif()

function(add_divided_test name)
  accel_add_test(NAME parallel/model/${name} COMMAND accel_tests parallel/model/${name}_test.cpp ${ARGN})
endfunction()
add_divided_test(tensor_parallel RANKS 1 2 4 LABELS tensor_parallel)
add_divided_test(pipeline RANKS 1 2 3 4 LABELS pipeline)
add_divided_test(all_axes RANKS 8 LABELS tensor_parallel pipeline)
set_tests_properties(parallel/model/schedule PROPERTIES LABELS pipeline)

if(ACCEL_HAS_MPI)
  accel_add_test(NAME checkpoint/reshard COMMAND accel_tests checkpoint/reshard_test.cpp RANKS 4)
endif()

foreach(name IN LISTS any_device)
  set(run COMMAND accel_tests ${name}_test.cpp)
  accel_add_test(NAME simulated_gpus/${name} ${run} --on=simulated_gpus RANKS 2 LABELS simulated_gpu)
  if(ACCEL_HAS_CUDA)
    accel_add_test(NAME one_gpu/${name} ${run} --on=one_gpu RANKS 1 2 LABELS gpu)
    accel_add_test(NAME one_gpu_with_nccl/${name} ${run} --on=one_gpu_with_nccl RANKS 2 LABELS gpu)
    accel_add_test(NAME gpus/${name} ${run} --on=gpus RANKS 2 4 LABELS multi_gpu)
  else()
    add_skipped_test(one_gpu/${name} CUDA gpu)
    add_skipped_test(gpus/${name} CUDA multi_gpu)
  endif()
endforeach()
# Hybrid sharding needs four ranks, and three divide nothing evenly.
accel_add_test(NAME simulated_gpus/hybrid RANKS 4 LABELS simulated_gpu
  COMMAND accel_tests --on=simulated_gpus "--gtest_filter=Parity.HoldsW*/Hybrid*")
foreach(name comm/communicator device/device)
  accel_add_test(NAME one_simulated_gpu/${name} RANKS 1 3 LABELS simulated_gpu
    COMMAND accel_tests ${name}_test.cpp --on=one_simulated_gpu)
endforeach()

add_subdirectory(docs)
add_subdirectory(fuzz)

foreach(route installed archive fetched)
  add_test(NAME package/${route} COMMAND ${CMAKE_COMMAND} -DROUTE=${route}
    "-DBUILD=${PROJECT_BINARY_DIR}" "-DGENERATOR=${CMAKE_GENERATOR}"
    "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DLIBTORCH=${LibTorch_ROOT_DIR}"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/package/check.cmake")
  set_tests_properties(package/${route} PROPERTIES TIMEOUT 1200 SKIP_REGULAR_EXPRESSION "Skipped: ")
endforeach()
set_tests_properties(package/fetched PROPERTIES PROCESSORS 2)

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  get_directory_property(all_tests TESTS)
  set_tests_properties(${all_tests} PROPERTIES TIMEOUT 1500)
endif()
