add_suite(comm/communicator RANKS 1 4 SLOW_RANKS 2 3 ON_GPUS)
add_runs(one_simulated_gpu/comm/communicator COMMAND comm/communicator_test.cpp --on=one_simulated_gpu
  RANKS 3 SLOW_RANKS 1 LABELS simulated_gpu)
add_suite(comm/operations RANKS 3 SLOW_RANKS 1 2 4)
