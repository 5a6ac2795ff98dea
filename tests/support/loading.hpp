// Loaders whose samples are their own numbers.
#pragma once

#include "support/trainer.hpp"

namespace accel::tests {

using NumberLoader = DataLoader<at::Tensor>;

class LoaderTest : public CheckpointTest {
 protected:
  template <typename Data>
  NumberLoader prepare(Data data, const DataLoaderOptions& options) {
    return accelerator->prepare(DataLoader(std::move(data), options));
  }

  /// What this rank is given in one pass, padding included.
  static Numbers own_pass(const NumberLoader& loader) {
    Numbers seen;
    for (const auto& batch : loader) std::ranges::copy(numbers_of(batch), std::back_inserter(seen));
    return seen;
  }

  /// The real samples of all ranks in one pass, in the epoch's order. It breaks after `batches`,
  /// and then first saves if asked to.
  enum class Then : std::uint8_t { Break, SaveAndBreak };
  Numbers whole_pass(const NumberLoader& loader, int64_t batches = -1, Then then = Then::Break) {
    Numbers seen;
    for (const auto& batch : loader) {
      std::ranges::copy(numbers_of(accelerator->gather_for_metrics(batch)),
                        std::back_inserter(seen));
      if (--batches != 0) continue;
      if (then == Then::SaveAndBreak) accelerator->save_state();
      break;
    }
    return seen;
  }

  /// A new Accelerator in which `data_ranks` read different data. The others must divide evenly.
  void restart_on(int data_ranks) { restart_with({.tp_size = ranks / data_ranks}); }
};

inline Numbers operator+(Numbers first, const Numbers& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Numbers sorted(Numbers numbers) {
  std::ranges::sort(numbers);
  return numbers;
}

}  // namespace accel::tests
