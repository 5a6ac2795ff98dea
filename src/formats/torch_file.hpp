// The files of Python's `torch.save`, and the similar ones that LibTorch writes.
#pragma once

#include "formats/datum.hpp"
#include "formats/limits.hpp"

namespace accel::detail {

/// Also takes the format of PyTorch before 1.6, and the files of `torch::pickle_save`. A module
/// from `torch::save` or `torch.jit.save` becomes its state dict. Tensors stay in the file, and two
/// that are the same view of one storage are one object. Throws `Damage`.
Datum read_torch_file(const std::shared_ptr<const InputFile>& file,
                      int64_t most_values = file_limits::pickle_values);

/// Throws, before it writes, if `read_torch_file` with the same limit would refuse the file.
void write_torch_file(const Datum& datum, const Sink& sink,
                      int64_t most_values = file_limits::own_pickle_values);

}  // namespace accel::detail
