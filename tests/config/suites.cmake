add_suite(config/reading)
add_suite(config/resolve)
