// The files of Python's `torch.save`. They are not those of LibTorch's `torch::save`.
#pragma once

#include "checkpoint/formats/datum.hpp"

namespace accel::detail {

/// Also takes the format of PyTorch before 1.6. Tensors stay in the file, and two that are the same
/// view of one storage are one object. Throws `Damage`.
Datum read_torch_file(const std::shared_ptr<const InputFile>& file);

void write_torch_file(const Datum& datum, const Sink& sink);

}  // namespace accel::detail
