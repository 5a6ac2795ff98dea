// Random choices that are the same on every platform.
#pragma once

#include <random>

#include "drawn/program.hpp"

namespace accel::tests::drawn {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  // The standard's distributions differ between libraries.
  int64_t below(uint64_t end) { return static_cast<int64_t>(random_() % end); }
  bool one_in(uint64_t count) { return below(count) == 0; }
  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  Launch draw_launch() {
    using enum ShardingStrategy;
    return {.strategy = among({NO_SHARD, NO_SHARD, SHARD_OPTIMIZER, SHARD_GRAD_OP, FULL_SHARD,
                               FULL_SHARD, HYBRID_SHARD, HYBRID_SHARD_ZERO2}),
            .has_small_units = one_in(2),
            .overlaps = one_in(3),
            .shards_checkpoints = one_in(2),
            .saves_asynchronously = one_in(4)};
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace accel::tests::drawn
