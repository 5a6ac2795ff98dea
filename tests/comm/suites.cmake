add_suite(comm/communicator RANKS 3 SLOW_RANKS 1 2 4 ON_GPUS)
add_runs(one_simulated_gpu/comm/communicator COMMAND comm/communicator_test.cpp --on=one_simulated_gpu
  RANKS 2 SLOW_RANKS 1 3 LABELS simulated_gpu)
add_suite(comm/operations RANKS 3 SLOW_RANKS 1 2 4)
add_suite(comm/differentiable RANKS 3 SLOW_RANKS 1 2)
