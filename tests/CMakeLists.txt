find_package(GTest REQUIRED)

# One program holds all tests, and each ctest runs those of one source file.
set(one_process
  base/base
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
  cli/commands
  cli/estimate
  cli/launch
  cli/machines
  examples
  testing/testing
  training/python_peers
)
set(many_ranks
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

set(sources ${one_process} ${launching} ${many_ranks})
list(TRANSFORM sources APPEND _test.cpp)
accel_add_program(accel_tests accel_tests
  main.cpp support/checks.cpp support/command.cpp support/training.cpp ${sources})
target_include_directories(accel_tests PRIVATE . ../src)
target_link_libraries(accel_tests PRIVATE GTest::gmock MPI::MPI_CXX)
add_dependencies(accel_tests accel_cli accel_self_test)
set_property(SOURCE support/command.cpp cli/machines_test.cpp config/resolve_test.cpp
  training/python_peers_test.cpp
  PROPERTY COMPILE_DEFINITIONS
  ACCEL_COMMAND="$<TARGET_FILE:accel_cli>" PROJECT_FOLDER="${PROJECT_SOURCE_DIR}")
if(ACCEL_BUILD_EXAMPLES)
  add_dependencies(accel_tests gpt_example fashion_mnist_example)
  set_property(SOURCE examples_test.cpp PROPERTY COMPILE_DEFINITIONS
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

add_test(NAME package COMMAND ${CMAKE_COMMAND} "-DBUILD=${PROJECT_BINARY_DIR}"
  "-DGENERATOR=${CMAKE_GENERATOR}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/package/check.cmake")
set_tests_properties(package PROPERTIES TIMEOUT 900)
