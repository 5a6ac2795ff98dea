add_suite(base/base)
