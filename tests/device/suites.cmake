add_suite(device/cuda ON_REAL_GPUS)
add_suite(device/device ON_GPUS)
add_runs(one_simulated_gpu/device/device COMMAND device/device_test.cpp --on=one_simulated_gpu
  RANKS 1 3 LABELS simulated_gpu)
