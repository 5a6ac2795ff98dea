add_suite(state/borrow RANKS 3 SLOW_RANKS 1 2 4 NEEDS_MPI)
add_suite(state/state)
