// The files of Python's `torch.save`, and the similar ones that LibTorch writes.
#pragma once

#include "formats/datum.hpp"
#include "formats/limits.hpp"

namespace accel::detail {

/// Reads the file's structure, and leaves tensors' data on disk. Equal views of one storage become
/// one tensor, and a module from `torch::save` or `torch.jit.save` its state dict. It also reads
/// the format of PyTorch before 1.6, and files from `torch::pickle_save`. Throws `Damage`.
Datum read_torch_file(const std::shared_ptr<const InputFile>& file,
                      int64_t most_values = file_limits::pickle_values);

/// Throws, before it writes, if `read_torch_file` with the same limit would refuse the file.
void write_torch_file(const Datum& datum, const Sink& sink,
                      int64_t most_values = file_limits::own_pickle_values);

}  // namespace accel::detail
