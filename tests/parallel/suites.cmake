add_suite(parallel/compression RANKS 3 SLOW_RANKS 2 4 ON_GPUS)
add_suite(parallel/data_parallel RANKS 2 SLOW_RANKS 1 3 4)
add_suite(parallel/deferred_init RANKS 4 SLOW_RANKS 1 2 3 ON_GPUS)
add_suite(parallel/parity RANKS 1 3 SLOW_RANKS 2 4 ON_GPUS)
# Hybrid sharding needs four ranks, and three divide nothing evenly.
add_runs(simulated_gpus/hybrid COMMAND --on=simulated_gpus "--gtest_filter=Parity.HoldsW*/Hybrid*"
  RANKS 4 LABELS simulated_gpu)
add_suite(parallel/plans)
add_suite(parallel/recomputation RANKS 2 SLOW_RANKS 1 3 4 ON_GPUS)
add_suite(parallel/sharded_access RANKS 3 SLOW_RANKS 2 4 ON_GPUS)
add_suite(parallel/sharded_training RANKS 4 SLOW_RANKS 2 3 ON_GPUS)
add_suite(parallel/sharding_cost RANKS 2 SLOW_RANKS 3 4 NEEDS_MPI)
add_suite(parallel/sync_batch_norm RANKS 3 SLOW_RANKS 1 2 4 ON_GPUS)
add_suite(parallel/unit_planner)

add_suite(parallel/model/all_axes RANKS 8 LABELS tensor_parallel pipeline)
add_suite(parallel/model/pipeline RANKS 1 4 SLOW_RANKS 2 3 ON_GPUS LABELS pipeline)
add_suite(parallel/model/schedule LABELS pipeline)
add_suite(parallel/model/tensor_parallel RANKS 1 4 SLOW_RANKS 2 ON_GPUS LABELS tensor_parallel)
