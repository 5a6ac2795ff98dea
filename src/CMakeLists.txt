# What the library and the command share. It does not use LibTorch.
add_library(accel_core OBJECT
  base/console.cpp
  base/environment.cpp
  base/machine.cpp
  base/phases.cpp
  base/process.cpp
  base/report.cpp
  base/roll_call.cpp
  base/sockets.cpp
  base/stop_signals.cpp
  base/text.cpp
  base/versions.cpp
  base/waiting.cpp
  base/whereabouts.cpp
  config/config.cpp
  config/keys_accelerate.cpp
  config/keys_deepspeed.cpp
  config/keys_paddle.cpp
  config/keys_top_level.cpp
  config/memory.cpp
  config/mesh_sizes.cpp
  config/schema.cpp
  config/settings.cpp
  config/values.cpp
  state/discovery.cpp
)
accel_set_warnings(accel_core)
accel_group_by_folder(accel_core)
set_target_properties(accel_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(accel_core PUBLIC . "${PROJECT_SOURCE_DIR}/include")
set_property(SOURCE base/versions.cpp PROPERTY COMPILE_DEFINITIONS
  ACCEL_VERSION="${PROJECT_VERSION}" ACCEL_HAS_CUDA=$<IF:$<BOOL:${ACCEL_HAS_CUDA}>,true,false>)
target_link_libraries(accel_core PUBLIC ${ACCEL_FMT} Threads::Threads)

# The files of checkpoints, likewise.
add_library(accel_formats OBJECT
  checkpoint/formats/datum.cpp
  checkpoint/formats/json.cpp
  checkpoint/formats/pickle_reader.cpp
  checkpoint/formats/pickle_writer.cpp
  checkpoint/formats/safetensors.cpp
  checkpoint/formats/tensor_bytes.cpp
  checkpoint/formats/torch_file.cpp
  checkpoint/formats/weight_files.cpp
  checkpoint/formats/zip.cpp
  checkpoint/storage/exports.cpp
  checkpoint/storage/files.cpp
  checkpoint/storage/folder.cpp
  checkpoint/storage/manifest.cpp
  checkpoint/storage/numbering.cpp
  checkpoint/storage/stored_checkpoint.cpp
)
accel_set_warnings(accel_formats)
accel_group_by_folder(accel_formats)
set_target_properties(accel_formats PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(accel_formats PUBLIC accel_core accel::libdeflate nlohmann_json::nlohmann_json)

add_library(accel SHARED
  accelerator.cpp
  checkpointing.cpp
  joining.cpp
  layers.cpp
  monitoring.cpp
  preparing.cpp
  processes.cpp
  progress.cpp
  checkpoint/background_save.cpp
  checkpoint/checkpointer.cpp
  checkpoint/commit.cpp
  checkpoint/copy_memory.cpp
  checkpoint/load_plan.cpp
  checkpoint/model_files.cpp
  checkpoint/save_plan.cpp
  checkpoint/snapshot.cpp
  checkpoint/state/optimizers.cpp
  checkpoint/state/progress.cpp
  checkpoint/state/randomness.cpp
  checkpoint/state/values.cpp
  checkpoint/state/weights.cpp
  checkpoint/verdict.cpp
  checkpoint/verification.cpp
  comm/background_queue.cpp
  comm/codec.cpp
  comm/communicator.cpp
  comm/device_communicator.cpp
  comm/diagnosis.cpp
  comm/host_group.cpp
  comm/operations.cpp
  comm/packed_parts.cpp
  comm/parts.cpp
  comm/shared_segment.cpp
  comm/shared_window_communicator.cpp
  comm/store/rendezvous.cpp
  comm/store/store.cpp
  comm/store/store_board.cpp
  comm/store/store_transport.cpp
  comm/traced_communicator.cpp
  comm/watch.cpp
  comm/window_kernel.cpp
  data/batch_plan.cpp
  data/feeds.cpp
  data/loader.cpp
  data/metrics.cpp
  data/order.cpp
  data/pass.cpp
  data/prefetcher.cpp
  data/rounds.cpp
  data/source.cpp
  data/upload.cpp
  device/gpus.cpp
  optim/fused_step.cpp
  optim/half_speed.cpp
  optim/optimizer_state.cpp
  optim/schedules.cpp
  parallel/compression.cpp
  parallel/data_parallel.cpp
  parallel/deferred_init.cpp
  parallel/device_move.cpp
  parallel/footprint.cpp
  parallel/grad_bucket.cpp
  parallel/gradient_reducer.cpp
  parallel/master_weight.cpp
  parallel/model/exchanges.cpp
  parallel/model/layers.cpp
  parallel/model/model_parallel.cpp
  parallel/model/placement.cpp
  parallel/model/schedule.cpp
  parallel/model/stages.cpp
  parallel/model/tensor_plan.cpp
  parallel/model_tensors.cpp
  parallel/plans.cpp
  parallel/recomputation.cpp
  parallel/registration.cpp
  parallel/replica.cpp
  parallel/sharding/gatherer.cpp
  parallel/sharding/layout.cpp
  parallel/sharding/shard_exchange.cpp
  parallel/sharding/shard_group.cpp
  parallel/sharding/sharded_weight.cpp
  parallel/sharding/sharding.cpp
  parallel/sharding/unit.cpp
  parallel/sharding/unit_planner.cpp
  parallel/shared_update.cpp
  parallel/sync_batch_norm.cpp
  parallel/whole_weights.cpp
  state/capabilities.cpp
  state/connection.cpp
  state/devices.cpp
  state/job.cpp
  state/mesh.cpp
  testing/test_tools.cpp
  torch_internals/allocator.cpp
  torch_internals/autocast.cpp
  torch_internals/autograd.cpp
  torch_internals/cpu_loops.cpp
  torch_internals/generators.cpp
  torch_internals/gradient_hook.cpp
  torch_internals/interception.cpp
  torch_internals/kernels.cpp
  torch_internals/private_members.cpp
  torch_internals/profiler.cpp
  torch_internals/storage_guard.cpp
  torch_internals/streams.cpp
  torch_internals/tensors.cpp
  tracking/event_file.cpp
  tracking/jsonl.cpp
  tracking/log_file.cpp
  tracking/mlflow.cpp
  tracking/mlflow_api.cpp
  tracking/progress_line.cpp
  tracking/step_summary.cpp
  tracking/tensorboard.cpp
  tracking/tracker_thread.cpp
  tracking/trackers.cpp
  tracking/values.cpp
  training/batch_size_search.cpp
  training/clipping.cpp
  training/debug_checks.cpp
  training/forward_scope.cpp
  training/join.cpp
  training/loss_scaling.cpp
  training/managed_optimizer.cpp
  training/managed_scheduler.cpp
  training/on_masters.cpp
  training/pipeline_runner.cpp
  training/training_step.cpp
  training/window.cpp
)
add_library(accel::accel ALIAS accel)
if(ACCEL_HAS_MPI)
  target_sources(accel PRIVATE comm/mpi/mpi_board.cpp comm/mpi/runtime.cpp comm/mpi/transport.cpp)
  target_link_libraries(accel PRIVATE MPI::MPI_CXX)
else()
  target_sources(accel PRIVATE comm/mpi/absent.cpp)
endif()
if(ACCEL_HAS_CURL)
  target_sources(accel PRIVATE tracking/http.cpp)
  target_link_libraries(accel PRIVATE CURL::libcurl)
else()
  target_sources(accel PRIVATE tracking/no_http.cpp)
endif()
if(ACCEL_HAS_CUDA)
  target_sources(accel PRIVATE device/cuda.cpp)
  target_link_libraries(accel PRIVATE accel::libtorch_cuda)
  set_source_files_properties(device/cuda.cpp PROPERTIES
    COMPILE_DEFINITIONS USE_C10D_NCCL SKIP_PRECOMPILE_HEADERS ON)
else()
  target_sources(accel PRIVATE device/no_cuda.cpp)
endif()
accel_compile_with_libtorch(accel)
accel_group_by_folder(accel)
# g++ takes a SmallVector inside LibTorch's TensorIterator for uninitialised.
set_property(SOURCE torch_internals/cpu_loops.cpp PROPERTY COMPILE_OPTIONS
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_include_directories(accel PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(accel PUBLIC accel::libtorch
  PRIVATE accel_core accel_formats ${CMAKE_DL_LIBS})
# Its exit handler must still be there when a program that loaded it with dlopen() ends.
target_link_options(accel PRIVATE LINKER:-z,nodelete)
# clang leaves a sanitizer's runtime to the program.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  target_link_options(accel PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(accel PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

add_subdirectory(cli)
