// The tensors and generators that a region of code uses, so that it can be replayed exactly.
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
    const void* storage;
  };
  struct Write {
    at::Tensor tensor;
    at::Tensor before;
  };

  /// Tensors from outside the region that it only read, such as weights.
  std::vector<Read> reads;
  /// The region's writes to outside tensors, such as BatchNorm's statistics, in order.
  std::vector<Write> writes;
  std::vector<GeneratorState> generators;

  /// Describes a tensor in `reads` that has changed since, if any.
  [[nodiscard]] std::optional<std::string> find_changed() const;
  /// Runs `work` with `writes` and `generators` rewound to the region's start, and then restores
  /// their present values.
  void rewind_for(c10::function_ref<void()> work) const;
};

/// Records the footprint of this thread's operations.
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
