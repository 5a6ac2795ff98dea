// LibTorch's archives as plain dicts. To read an archive as LibTorch writes it would run any
// TorchScript code in the file.
#pragma once

#include <torch/serialize/archive.h>

namespace accel::detail {

/// The archive's entries, sharing its tensors. A nested archive is a dict whose key ends in '/'.
c10::impl::GenericDict archive_as_dict(torch::serialize::OutputArchive& archive);

/// Undoes `archive_as_dict`. It moves tensors to `device`, which an optimizer's `load` does not.
std::shared_ptr<torch::serialize::InputArchive> dict_as_archive(
    const c10::impl::GenericDict& dict, std::optional<c10::Device> device = {});

}  // namespace accel::detail
