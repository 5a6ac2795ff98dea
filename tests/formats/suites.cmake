add_suite(formats/formats)
add_suite(formats/model_files RANKS 1 3 SLOW_RANKS 2 4)
add_suite(formats/python_files)
