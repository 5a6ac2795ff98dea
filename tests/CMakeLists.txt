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
  examples
  testing/testing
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
  training/local_sgd
  training/optimizer
  training/precision
  training/scaler
)
if(NOT ACCEL_BUILD_EXAMPLES)
  list(REMOVE_ITEM launching examples)
endif()

add_library(accel_test_support OBJECT
  support/checks.cpp support/faulty_disk.cpp support/trainer.cpp support/training.cpp)
accel_compile_with_libtorch(accel_test_support)
accel_group_by_folder(accel_test_support)
target_include_directories(accel_test_support PUBLIC . ../src)
target_link_libraries(accel_test_support PUBLIC accel::accel GTest::gmock)
accel_add_program(checkpoint_program checkpoint_program checkpoint/program.cpp)
target_link_libraries(checkpoint_program PRIVATE accel_test_support)

set(sources ${one_process} ${launching} ${many_ranks} checkpoint/reshard)
list(TRANSFORM sources APPEND _test.cpp)
accel_add_program(accel_tests accel_tests main.cpp support/command.cpp ${sources})
target_link_libraries(accel_tests PRIVATE accel_test_support MPI::MPI_CXX)
add_dependencies(accel_tests accel_cli accel_self_test checkpoint_program)
target_compile_definitions(accel_tests PRIVATE
  ACCEL_COMMAND="$<TARGET_FILE:accel_cli>" PROJECT_FOLDER="${PROJECT_SOURCE_DIR}"
  CHECKPOINT_PROGRAM="$<TARGET_FILE:checkpoint_program>")
if(ACCEL_BUILD_EXAMPLES)
  add_dependencies(accel_tests gpt_example fashion_mnist_example)
  target_compile_definitions(accel_tests PRIVATE
    GPT_EXAMPLE="$<TARGET_FILE:gpt_example>"
    FASHION_MNIST_EXAMPLE="$<TARGET_FILE:fashion_mnist_example>")
endif()

foreach(name IN LISTS one_process launching)
  add_test(NAME ${name} COMMAND accel_tests ${name}_test.cpp)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()
set_tests_properties(${launching} PROPERTIES PROCESSORS 2)
foreach(name IN LISTS many_ranks)
  accel_add_test(NAME ${name} COMMAND accel_tests ${name}_test.cpp RANKS 1 2 3 4)
endforeach()

accel_add_test(NAME checkpoint/reshard COMMAND accel_tests checkpoint/reshard_test.cpp RANKS 4)

add_subdirectory(fuzz)

add_test(NAME package COMMAND ${CMAKE_COMMAND} "-DBUILD=${PROJECT_BINARY_DIR}"
  "-DGENERATOR=${CMAKE_GENERATOR}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/package/check.cmake")
set_tests_properties(package PROPERTIES TIMEOUT 900)
