add_suite(tuning/adapters RANKS 1 4 SLOW_RANKS 2 ON_GPUS LABELS fine_tuning)
add_suite(tuning/formats RANKS 4 SLOW_RANKS 2 ON_REAL_GPUS LABELS fine_tuning)
add_suite(tuning/optimizers RANKS 4 SLOW_RANKS 2 ON_GPUS LABELS fine_tuning)
add_suite(tuning/references LABELS fine_tuning)
