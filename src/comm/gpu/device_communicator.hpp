#pragma once

#include <memory>

#include "comm/communicator.hpp"
#include "comm/store/store.hpp"
#include "device/gpus.hpp"

namespace accel::detail {

/// Collective. Makes a communicator on a `c10d::Backend`, which is NCCL on CUDA.
///
/// Tensors on `device` go through a backend from `gpus`, which meets in `store`. Those calls return
/// once the work is queued; this thread's current stream then waits for it. Tensors in host memory
/// take `host`, so agreeing on a collective never makes the host wait for a GPU. Large ones go
/// through the GPUs instead if `host` would send them between hosts through the store.
///
/// NCCL forbids two threads to use one GPU's communicators at once, and can deadlock unless all
/// ranks launch on them in one order. So another thread needs a `split_for_host`.
std::shared_ptr<Communicator> make_backend_communicator(std::shared_ptr<Communicator> host,
                                                        c10::Device device, const Gpus& gpus,
                                                        const Store& store);

}  // namespace accel::detail
