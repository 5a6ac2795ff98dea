#include "checkpoint/snapshot.hpp"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <atomic>
#include <cmath>
#include <thread>
#include <unordered_set>

#include "base/machine.hpp"
#include "torch_internals/storage_guard.hpp"
#include "torch_internals/streams.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

// Small enough to be still in the cache when it is written, after its checksum has read it.
constexpr int64_t piece_bytes = int64_t{512} << 10;

struct Copy {
  char* target;
  const char* source;
  size_t bytes;
};

// Training stands still until this is done, so the host's other cores are free to help.
void copy_in_parallel(const std::vector<Copy>& copies) {
  constexpr int most_threads = 8;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < copies.size(); index = next++) {
      std::memcpy(copies[index].target, copies[index].source, copies[index].bytes);
    }
  };
  std::vector<std::jthread> helpers(std::min(usable_cores(), most_threads) - 1);
  for (auto& helper : helpers) helper = std::jthread(work);
  work();
}

Flaw flaw_in(at::Tensor values) {
  if (values.is_complex()) values = at::view_as_real(values);
  // LibTorch cannot reduce the 8-bit types, which are not trained.
  if (!values.is_floating_point() || values.element_size() < 2 || values.numel() == 0)
    return Flaw::None;
  const auto [least, most] = at::aminmax(values);
  const auto highest = most.item<double>();
  if (!std::isfinite(highest) && !(highest < 0)) return highest > 0 ? Flaw::Infinity : Flaw::NaN;
  return std::isinf(least.item<double>()) ? Flaw::MinusInfinity : Flaw::None;
}

}  // namespace

const ElementType& element_type(at::ScalarType dtype) {
  const auto* type = find_element_type(&ElementType::name, dtype_name(dtype));
  if (type == nullptr) fail("cannot store a tensor of {}", dtype_name(dtype));
  return *type;
}

at::ScalarType scalar_type(const ElementType& type) {
  for (int index = 0; index < static_cast<int>(at::ScalarType::Undefined); ++index) {
    const auto dtype = static_cast<at::ScalarType>(index);
    if (dtype_name(dtype) == type.name) return dtype;
  }
  throw Malformed("it holds a tensor of {}, which LibTorch lacks", type.name);
}

HeldTensor::HeldTensor(at::Tensor local, Layout own_layout)
    : TensorBytes(element_type(local.scalar_type()), own_layout.sizes),
      values(std::move(local)),
      layout(std::move(own_layout)) {}

void HeldTensor::stream(const Sink& sink) const {
  at::Tensor memory = values;
  if (gathering) {
    memory = sink ? gathering->buffer.narrow(0, 0, bytes).view(values.scalar_type()) : at::Tensor();
    gather_whole(gathering->groups, layout, values, memory, at::kCPU);
  }
  if (!sink || bytes == 0) return;
  const at::Tensor ordered = memory.as_strided(shape, layout.strides).contiguous().cpu();
  const std::string_view all(static_cast<const char*>(ordered.const_data_ptr()), bytes);
  for (int64_t done = 0; done < bytes; done += piece_bytes) sink(all.substr(done, piece_bytes));
}

Snapshot::Snapshot(Groups groups)
    : gathering_(std::make_shared<Gathering>(Gathering{std::move(groups)})) {}

std::shared_ptr<const HeldTensor> Snapshot::keep(std::shared_ptr<HeldTensor> tensor) {
  tensor->is_trained = is_trained_;
  held_.push_back(tensor);
  return tensor;
}

std::shared_ptr<const HeldTensor> Snapshot::hold(const at::Tensor& tensor) {
  element_type(tensor.scalar_type());
  if (tensor.is_meta()) fail("cannot store {}, which is on the meta device", describe(tensor));
  at::Tensor dense = tensor.detach();
  if (dense.layout() != at::kStrided) dense = dense.to_dense();
  if (guard_of(dense) || !is_dense(dense) || dense.is_conj() || dense.is_neg()) {
    dense = at::empty(dense.sizes(), dense.options()).copy_(dense);
  }
  return keep(std::make_shared<HeldTensor>(flat_memory(dense, {.end = dense.numel()}),
                                           Layout(dense, make_mesh({1, 1, 1, 1, 1}, 0, 1))));
}

std::shared_ptr<const HeldTensor> Snapshot::hold(const at::Tensor& local, const Layout& layout,
                                                 std::string_view name) {
  if (!layout.is_partial()) return hold(local);
  const bool is_slice = !layout.is_sharded && layout.is_here();
  const auto held = std::make_shared<HeldTensor>(
      is_slice ? layout.flatten(local)
               : untracked(local.is_sparse() ? local.to_dense() : local).contiguous(),
      layout);
  if (layout.is_sharded) signature_ += fmt::format(" {}", name);
  held->gathering = gathering_;
  return keep(held);
}

TensorPart Snapshot::share_of(const HeldTensor& tensor, int64_t holders, int64_t holder) {
  const Range share = even_part(tensor.values.numel(), holders, holder);
  const int64_t begin = tensor.layout.local_elements().begin + share.begin;
  return {.names = {},
          .shape = tensor.shape,
          .strides = tensor.layout.strides,
          .runs = tensor.layout.runs({.begin = begin, .end = begin + share.size()}),
          .values = hold(tensor.values.narrow(0, share.begin, share.size()))};
}

std::vector<std::shared_ptr<HeldTensor>> Snapshot::in_use() const {
  std::vector<std::shared_ptr<HeldTensor>> tensors;
  for (const auto& held : held_) {
    if (auto tensor = held.lock()) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

Flaw Snapshot::find_flaw() const {
  Flaw worst = Flaw::None;
  for (const auto& tensor : in_use()) {
    Flaw flaw = flaw_in(tensor->values);
    if (!tensor->is_trained) flaw = flaw == Flaw::NaN ? Flaw::RegisteredNaN : Flaw::None;
    worst = std::max(worst, flaw);
  }
  return worst;
}

void Snapshot::reserve_for_gathering() {
  int64_t largest = 0;
  for (const auto& tensor : in_use())
    largest = std::max(largest, tensor->gathering ? tensor->bytes : 0);
  gathering_->buffer = at::empty({largest}, at::kByte);
}

void Snapshot::copy_into(CopyMemory& copies) {
  constexpr int64_t alignment = 64;
  constexpr size_t most_per_copy = size_t{16} << 20;
  const auto tensors = in_use();
  const auto room_for = [&](const auto& tensor) {
    return round_up(static_cast<int64_t>(tensor->values.nbytes()), alignment);
  };
  int64_t total = 0;
  for (const auto& tensor : tensors) total += room_for(tensor);
  const at::Tensor& memory = copies.take(total);

  std::vector<Copy> pieces;
  std::vector<at::Tensor> sources;
  std::unordered_set<c10::Device> devices;
  int64_t offset = 0;
  for (const auto& tensor : tensors) {
    const at::Tensor& source = sources.emplace_back(tensor->values);
    const size_t bytes = source.nbytes();
    tensor->values =
        memory.narrow(0, offset, static_cast<int64_t>(bytes)).view(source.scalar_type());
    offset += room_for(tensor);
    if (!source.is_cpu()) {
      tensor->values.copy_(source, /*non_blocking=*/true);
      devices.insert(source.device());
      continue;
    }
    for (size_t done = 0; done < bytes; done += most_per_copy) {
      pieces.push_back({static_cast<char*>(tensor->values.data_ptr()) + done,
                        static_cast<const char*>(source.const_data_ptr()) + done,
                        std::min(most_per_copy, bytes - done)});
    }
  }
  copy_in_parallel(pieces);
  for (const c10::Device device : devices) current_stream(device).synchronize();
}

}  // namespace accel::detail
