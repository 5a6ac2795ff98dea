find_package(ZLIB REQUIRED)

accel_add_program(gpt_example gpt gpt.cpp)
target_compile_definitions(gpt_example PRIVATE DEFAULT_TEXT="${PROJECT_SOURCE_DIR}/LICENSE")

accel_add_program(fashion_mnist_example fashion_mnist fashion_mnist.cpp)
target_link_libraries(fashion_mnist_example PRIVATE ZLIB::ZLIB)

accel_add_program(gpt2_example finetune_gpt2 gpt2/finetune.cpp)
target_link_libraries(gpt2_example PRIVATE nlohmann_json::nlohmann_json)

if(ACCEL_HAS_MPI)
  accel_add_program(surrogate_example surrogate surrogate.cpp)
  target_link_libraries(surrogate_example PRIVATE MPI::MPI_CXX)
endif()

if(MPI_Fortran_HAVE_F08_MODULE)
  add_executable(burgers_example fortran/burgers.f90)
  set_target_properties(burgers_example PROPERTIES OUTPUT_NAME burgers)
  target_link_libraries(burgers_example PRIVATE accel::fortran MPI::MPI_Fortran)
endif()

accel_add_program(parallel_gpt_example parallel_gpt parallel_gpt.cpp)

accel_add_program(contrastive_example contrastive contrastive.cpp)

accel_add_program(text_stream_example text_stream text_stream.cpp)
target_compile_definitions(text_stream_example PRIVATE DEFAULT_FOLDER="${PROJECT_SOURCE_DIR}/docs")

accel_add_program(hub_example finetune_hub hub/finetune.cpp)
target_link_libraries(hub_example PRIVATE nlohmann_json::nlohmann_json)
