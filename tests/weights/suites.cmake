add_suite(weights/layout)
