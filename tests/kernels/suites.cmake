add_suite(kernels/kernels LABELS compile)
add_suite(kernels/compile RANKS 2 SLOW_RANKS 1 3 4 LABELS compile)
