accel_add_program(step_benchmark step step.cpp)
target_include_directories(step_benchmark PRIVATE "${PROJECT_SOURCE_DIR}/examples")

accel_add_program(divided_step_benchmark divided_step divided_step.cpp)
target_include_directories(divided_step_benchmark PRIVATE "${PROJECT_SOURCE_DIR}/examples")

accel_add_program(exported_step_benchmark exported_step exported_step.cpp)

accel_add_program(foreign_step_benchmark foreign_step foreign_step.cpp)
target_link_libraries(foreign_step_benchmark PRIVATE accel::c)

accel_add_program(products_benchmark products products.cpp)
target_include_directories(products_benchmark PRIVATE "${PROJECT_SOURCE_DIR}/src")

accel_add_program(sparse_step_benchmark sparse_step sparse_step.cpp)

accel_add_program(checkpoint_benchmark checkpoint checkpoint.cpp)
target_include_directories(checkpoint_benchmark PRIVATE "${PROJECT_SOURCE_DIR}/examples")

accel_add_program(loader_benchmark loader loader.cpp)

accel_add_program(recompute_benchmark recompute recompute.cpp)
target_include_directories(recompute_benchmark PRIVATE "${PROJECT_SOURCE_DIR}/examples")

accel_add_program(checks_benchmark checks checks.cpp)
target_include_directories(checks_benchmark PRIVATE
  "${PROJECT_SOURCE_DIR}/examples" "${PROJECT_SOURCE_DIR}/src")

if(ACCEL_HAS_MPI)
  accel_add_program(all_reduce_benchmark all_reduce all_reduce.cpp)
  target_include_directories(all_reduce_benchmark PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(all_reduce_benchmark PRIVATE MPI::MPI_CXX)
endif()
