add_suite(config/accelerate)
add_suite(config/launch_lines)
add_suite(config/reading)
add_suite(config/resolve)
