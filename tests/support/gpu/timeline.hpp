// Finds what would go wrong if a simulated GPU's streams really ran side by side.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <tuple>

namespace accel::tests {

/// Work runs at once, but each stream has a vector clock. Two uses of the same bytes, of which one
/// writes, fail the test unless an event or the host orders them. So does freeing memory that its
/// own stream could then reuse while another is still at it.
class Timeline {
 public:
  static constexpr int streams = 64;
  using Clock = std::array<uint32_t, streams>;

  /// Never destroyed, since tensors may outlive static objects.
  static Timeline& instance();

  void allocate(const std::byte* first, size_t bytes, int stream);
  void free(const std::byte* first);
  /// As the allocator's `recordStream`.
  void record(const std::byte* first, int stream);
  void use(const std::byte* first, size_t bytes, int stream, bool writes, std::string_view by);

  Clock mark(int stream);
  void wait(int stream, const Clock& event);
  void wait_on_host(const Clock& event);

  /// Uses so far on streams other than the default one.
  int64_t side_uses();

 private:
  struct Use {
    uint32_t time = 0;
    std::string by;
  };
  struct Block {
    size_t bytes = 0;
    int stream = 0;
    std::set<int> recorded{};
    /// The latest, by first and last byte, stream and whether it wrote.
    std::map<std::tuple<const std::byte*, const std::byte*, int, bool>, Use> uses{};
  };

  /// What work launched on the stream now would come after.
  Clock& clock_of(int stream);

  std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;
  std::array<Clock, streams> clocks_{};
  Clock host_{};
  int64_t side_uses_ = 0;
};

}  // namespace accel::tests
