#include "rewrite/footprint.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace accel::detail {

std::optional<std::string> Footprint::find_changed() const {
  for (const Read& read : reads) {
    if (!read.watch.was_written()) continue;
    return fmt::format("{}[{}]", dtype_name(read.dtype), fmt::join(read.sizes, ", "));
  }
  return std::nullopt;
}

void Footprint::rewind_for(c10::function_ref<void()> work) const {
  std::vector<GeneratorState> present_generators;
  present_generators.reserve(generators.size());
  for (const auto& state : generators) present_generators.emplace_back(state.generator());
  std::vector<std::pair<at::Tensor, int64_t>> present_values;
  present_values.reserve(writes.size());
  for (const Write& write : writes) {
    present_values.emplace_back(write.tensor.clone(), version(write.tensor));
  }
  const auto put_back = c10::make_scope_exit([&] {
    for (const auto& state : present_generators) state.restore();
    for (size_t index = 0; index < writes.size(); ++index) {
      untracked(writes[index].tensor).copy_(present_values[index].first);
      set_version(writes[index].tensor, present_values[index].second);
    }
  });
  for (const auto& state : generators) state.restore();
  for (size_t index = writes.size(); index-- > 0;) {
    untracked(writes[index].tensor).copy_(writes[index].before);
  }
  work();
}

FootprintRecorder::FootprintRecorder(c10::Device device) {
  const WithoutInterceptors unseen;
  footprint_.generators.emplace_back(default_generator(at::kCPU));
  if (!device.is_cpu()) footprint_.generators.emplace_back(default_generator(device));
}

void FootprintRecorder::note(const at::Tensor& tensor, bool is_written) {
  const void* storage = storage_identity(tensor);
  if (storage == nullptr || made_here_.contains(storage)) return;
  if (!is_written) {
    if (read_.contains(storage)) return;
    read_.emplace(storage, Footprint::Read{.watch = WriteWatch(tensor),
                                           .dtype = tensor.scalar_type(),
                                           .sizes = at::DimVector(tensor.sizes()),
                                           .storage = storage});
    return;
  }
  written_.insert(storage);
  const WithoutInterceptors unseen;
  const at::Tensor data = tensor.tensor_data();
  const auto same_elements = [&](const Footprint::Write& write) {
    return write.tensor.is_alias_of(data) &&
           write.tensor.storage_offset() == data.storage_offset() &&
           write.tensor.sizes() == data.sizes() && write.tensor.strides() == data.strides();
  };
  if (std::ranges::any_of(footprint_.writes, same_elements)) return;
  footprint_.writes.push_back({.tensor = data, .before = data.clone()});
}

void FootprintRecorder::handle(Operation& operation) {
  const auto arguments = operation.arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (arguments[index].isGenerator()) {
      const auto generator = arguments[index].toGenerator();
      if (std::ranges::count(footprint_.generators, generator, &GeneratorState::generator) > 0) {
        continue;
      }
      const WithoutInterceptors unseen;
      footprint_.generators.emplace_back(generator);
    }
    for_each_tensor(arguments[index],
                    [&](const at::Tensor& tensor) { note(tensor, operation.writes(index)); });
  }
  operation.proceed();
  for (const c10::IValue& result : operation.results()) {
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      const void* storage = storage_identity(tensor);
      if (!read_.contains(storage) && !written_.contains(storage)) made_here_.insert(storage);
    });
  }
}

Footprint FootprintRecorder::finish() {
  for (auto& [storage, read] : read_) {
    if (!written_.contains(storage)) footprint_.reads.push_back(std::move(read));
  }
  return std::move(footprint_);
}

}  // namespace accel::detail
