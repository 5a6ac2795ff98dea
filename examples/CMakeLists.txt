find_package(ZLIB REQUIRED)

accel_add_program(gpt_example gpt gpt.cpp)
target_compile_definitions(gpt_example PRIVATE DEFAULT_TEXT="${PROJECT_SOURCE_DIR}/LICENSE")

accel_add_program(fashion_mnist_example fashion_mnist fashion_mnist.cpp)
target_link_libraries(fashion_mnist_example PRIVATE ZLIB::ZLIB)
