#include "exported/stored_weights.hpp"

#include <ATen/Functions.h>

#include "graph/operators.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/deferred_init.hpp"

namespace accel::detail {
namespace {

at::Tensor read_bytes(const Pt2Archive& archive, const std::string& record, Range bytes) {
  auto memory = at::empty({bytes.size()}, at::kByte);
  if (bytes.size() > 0)
    archive.read(record, bytes.begin, {static_cast<char*>(memory.data_ptr()), memory.nbytes()});
  return memory;
}

// `first_byte` is where `memory` begins in the record.
at::Tensor place(const ArchivedTensor& tensor, const at::Tensor& memory, int64_t first_byte) {
  const auto empty = at::empty({0}, dtype_named(tensor.type->name));
  return empty.set_(memory.storage(), (tensor.bytes.begin - first_byte) / empty.element_size(),
                    tensor.sizes, tensor.strides);
}

// Views of the same elements, such as a matrix and its transpose, must go on sharing them.
bool overlap(const std::vector<const ArchivedTensor*>& by_place) {
  return std::ranges::adjacent_find(by_place, [](const auto* left, const auto* right) {
           return left->bytes.end > right->bytes.begin;
         }) != by_place.end();
}

at::Tensor read_alone(const std::shared_ptr<const Pt2Archive>& archive,
                      const ArchivedTensor& tensor) {
  return make_on_demand(
      tensor.sizes, tensor.strides, dtype_named(tensor.type->name), [archive, tensor] {
        return place(tensor, read_bytes(*archive, tensor.record, tensor.bytes), tensor.bytes.begin);
      });
}

}  // namespace

TensorsByName make_tensors(const std::shared_ptr<const Pt2Archive>& archive,
                           const std::map<std::string, ArchivedTensor>& stored) {
  const WithoutInterceptors unseen;
  // An empty tensor is tied to none.
  const auto key_of = [](const auto& entry) {
    const ArchivedTensor& tensor = entry.second;
    return std::tuple(tensor.bytes.begin, tensor.sizes, tensor.strides, tensor.type,
                      tensor.is_parameter, tensor.bytes.size() == 0 ? entry.first : "");
  };
  using Key = decltype(key_of(*stored.begin()));
  std::map<std::string, std::map<Key, std::vector<std::string>>> records;
  for (const auto& entry : stored)
    records[entry.second.record][key_of(entry)].push_back(entry.first);

  TensorsByName tensors;
  for (const auto& [record, members] : records) {
    std::vector<const ArchivedTensor*> by_place;
    int64_t end = 0;
    for (const auto& [key, names] : members)
      end = std::max(end, by_place.emplace_back(&stored.at(names[0]))->bytes.end);
    const at::Tensor shared =
        overlap(by_place) ? read_bytes(*archive, record, {.end = end}) : at::Tensor();
    for (const auto& [key, names] : members) {
      const ArchivedTensor& first = stored.at(names[0]);
      const at::Tensor tensor =
          shared.defined() ? place(first, shared, 0) : read_alone(archive, first);
      tensor.set_requires_grad(first.is_parameter && first.requires_grad);
      for (const std::string& name : names) tensors[name] = tensor;
    }
  }
  return tensors;
}

}  // namespace accel::detail
