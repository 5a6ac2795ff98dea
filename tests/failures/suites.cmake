add_test_program(failing_program failures/program.cpp)

add_suite(failures/failures LAUNCHES USES failing_program)
