#include "torch_internals/archives.hpp"

#include "torch_internals/private_members.hpp"

namespace accel::detail {
namespace {

constexpr char archive_mark = '/';

c10::impl::GenericDict attributes_as_dict(const torch::jit::Module& module) {
  const c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& entry : module.named_attributes(/*recurse=*/false)) {
    if (entry.value.isModule()) {
      dict.insert(entry.name + archive_mark, attributes_as_dict(entry.value.toModule()));
    } else {
      dict.insert(entry.name, entry.value);
    }
  }
  return dict;
}

c10::IValue moved_to(c10::Device device, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return value.toTensor().to(device);
  if (!value.isList()) return value;
  auto list = value.toList();
  for (size_t index = 0; index < list.size(); ++index)
    list.set(index, moved_to(device, list.get(index)));
  return list;
}

void fill_archive(torch::serialize::OutputArchive& archive, const c10::impl::GenericDict& dict,
                  std::optional<c10::Device> device) {
  for (const auto& entry : dict) {
    const std::string& key = entry.key().toStringRef();
    if (!key.ends_with(archive_mark) || !entry.value().isGenericDict()) {
      archive.write(key, device ? moved_to(*device, entry.value()) : entry.value());
      continue;
    }
    torch::serialize::OutputArchive inner(archive.compilation_unit());
    fill_archive(inner, entry.value().toGenericDict(), device);
    archive.write(key.substr(0, key.size() - 1), inner);
  }
}

}  // namespace

c10::impl::GenericDict archive_as_dict(torch::serialize::OutputArchive& archive) {
  return attributes_as_dict(entries_of(archive));
}

std::shared_ptr<torch::serialize::InputArchive> dict_as_archive(const c10::impl::GenericDict& dict,
                                                                std::optional<c10::Device> device) {
  torch::serialize::OutputArchive written;
  fill_archive(written, dict, device);
  auto archive = std::make_shared<torch::serialize::InputArchive>();
  entries_of(*archive) = entries_of(written);
  return archive;
}

}  // namespace accel::detail
