target_sources(accel_tests PRIVATE ../src/cli/failure_mark.cpp)

add_suite(cli/commands LAUNCHES)
add_suite(cli/estimate LAUNCHES)
add_suite(cli/launch LAUNCHES)
add_suite(cli/machines LAUNCHES NEEDS_MPI USES checkpoint_program)
add_suite(cli/store LAUNCHES USES checkpoint_program)
