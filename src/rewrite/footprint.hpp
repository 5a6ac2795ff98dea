// What a stretch of code takes from outside and leaves behind, so that it can be run again exactly.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "torch_internals/generators.hpp"
#include "torch_internals/interception.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

struct Footprint {
  struct Read {
    WriteWatch watch;
    at::ScalarType dtype;
    at::DimVector sizes;
  };
  struct Write {
    at::Tensor tensor;
    at::Tensor before;
  };

  /// Tensors that existed before it, such as weights, and that it left alone.
  std::vector<Read> reads;
  /// Those that it wrote to, such as BatchNorm's statistics, in the order of the writes.
  std::vector<Write> writes;
  std::vector<GeneratorState> generators;

  /// Describes a tensor in `reads` that has since been written to, if there is one.
  [[nodiscard]] std::optional<std::string> find_changed() const;
  /// Runs `work` with the tensors in `writes` and the generators as the code found them, and then
  /// puts back their present values.
  void rewind_for(c10::function_ref<void()> work) const;
};

/// Records the footprint of what its thread runs.
class FootprintRecorder final : public Interceptor {
 public:
  explicit FootprintRecorder(c10::Device device);
  void handle(Operation& operation) override;
  [[nodiscard]] Footprint finish();

 private:
  void note(const at::Tensor& tensor, bool is_written);

  Footprint footprint_;
  // By storage.
  std::unordered_set<const void*> made_here_;
  std::unordered_set<const void*> written_;
  std::unordered_map<const void*, Footprint::Read> read_;
};

}  // namespace accel::detail
