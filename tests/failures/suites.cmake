add_test_program(failing_program failures/program.cpp)

add_suite(cli/isolation LAUNCHES USES failing_program)
add_suite(failures/failures LAUNCHES USES failing_program)
add_suite(failures/preemption LAUNCHES NEEDS_MPI)
