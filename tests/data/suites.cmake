add_suite(data/batch_plan)
add_suite(data/loader RANKS 1 3 SLOW_RANKS 2 4)
add_suite(data/source RANKS 2 SLOW_RANKS 1 3 4)
