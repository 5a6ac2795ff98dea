#pragma once

#include <accel/error.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/integers.hpp"
#include "comm/watch/watch.hpp"

namespace accel::detail {

class HostGroup;

enum class ReduceOp : std::uint8_t { Sum, Mean, Min, Max };

/// A rank's place in a group.
struct Membership {
  int rank = 0;
  /// Each member's rank in the job.
  std::vector<int> job_ranks{0};
  /// Null for a process on its own.
  std::shared_ptr<Watch> watch{};

  static Membership of_job(int rank, int ranks, std::shared_ptr<Watch> watch);
};

/// A group of ranks and the transport between them.
///
/// Except for `send` and `receive`, all ranks make the same calls in the same order, with tensors
/// of the same dtype and size; `require_same` checks that. Tensors are contiguous, and in host
/// memory unless it is a communicator for GPUs. Calls block, and throw `Error` when another rank
/// has left or does not arrive within the time-out. One thread at a time may use a communicator.
class Communicator {
 public:
  explicit Communicator(Membership membership) : membership_(std::move(membership)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  [[nodiscard]] int rank() const { return membership_.rank; }
  [[nodiscard]] int size() const { return static_cast<int>(membership_.job_ranks.size()); }
  [[nodiscard]] const Membership& membership() const { return membership_; }
  /// Only a process on its own has none.
  [[nodiscard]] Watch& watch() const { return *membership_.watch; }

  /// For people: "none", "MPI", "shared windows" and so on.
  [[nodiscard]] virtual std::string transport() const = 0;

  virtual void barrier() = 0;

  /// Reduces in place. All ranks get the same bits, and so does a rerun. Takes integers (but not
  /// for `Mean`) and real floating types; 16-bit ones are added up in float32, except by NCCL.
  virtual void all_reduce(const at::Tensor& tensor, ReduceOp op) = 0;

  /// `rows` has `size()` rows of real numbers, and is overwritten. `own` gets the ranks' mean of
  /// this rank's row.
  virtual void average_rows(const at::Tensor& own, const at::Tensor& rows);

  virtual void broadcast(const at::Tensor& tensor, int root) = 0;

  /// `whole` has `size()` times the elements of `part`, in rank order.
  virtual void all_gather(const at::Tensor& whole, const at::Tensor& part) = 0;

  /// Both have `size()` equal rows. Row r of `sent` becomes this rank's row of `received` on rank
  /// r.
  virtual void all_to_all(const at::Tensor& received, const at::Tensor& sent) = 0;

  /// Writes a stretch of this rank's bytes for `destination` into `row`.
  using Fill = c10::function_ref<void(int destination, Range bytes, const at::Tensor& row)>;
  /// Reads that stretch of each rank's bytes for this one.
  using Take = c10::function_ref<void(Range bytes, std::span<const at::Tensor> rows)>;
  enum class Pattern : std::uint8_t {
    AllGather,  ///< All ranks get the same, and `fill` is told this rank.
    AllToAll,   ///< A rank sends nothing to itself, and its own row has no meaning.
  };
  /// Sends `bytes` bytes to each rank through a buffer of bounded size, in stretches that begin at
  /// multiples of 64. Rows are byte vectors, and valid only during a callback.
  virtual void stream(Pattern pattern, int64_t bytes, Fill fill, Take take);

  /// Tensors between one pair of ranks arrive in order. `send` may block until they are received.
  virtual void send(const at::Tensor& tensor, int destination) = 0;
  virtual void receive(const at::Tensor& tensor, int source) = 0;
  /// As `send`, but if it `buffers_sends()` it never waits for the receiver. The tensor must own
  /// its memory, and stay as it is until `finish_sends`.
  virtual void start_send(const at::Tensor& tensor, int destination) { send(tensor, destination); }
  virtual void finish_sends() {}
  [[nodiscard]] virtual bool buffers_sends() const { return false; }

  /// The group of the ranks that pass the same `color`, which is not negative, in their order here.
  virtual std::shared_ptr<Communicator> split(int color) = 0;

  /// A zeroed vector that `all_reduce` handles fastest, whole or in slices; all ranks must then
  /// pass the same slice. It stays valid after the communicator is gone.
  virtual at::Tensor allocate(int64_t count, at::ScalarType dtype);

  /// The ranks that can share memory with this one, if the transport does that.
  virtual HostGroup* host_group() { return nullptr; }

  /// Whether ranks are on several hosts, so that a reduction mostly waits for the network.
  [[nodiscard]] virtual bool spans_hosts() const { return false; }

  /// Whether a GPU's tensors move while the host goes on.
  [[nodiscard]] virtual bool queues_work() const { return false; }

  /// Whether another thread may use a `split` of this communicator at the same time.
  [[nodiscard]] virtual bool allows_threads() const { return true; }

  /// Makes a wait on another thread throw. Any thread may call it; nothing may be called after it.
  virtual void cancel() {}

  /// Opens an operation: throws on all ranks unless all pass the same `operation`, and lists what
  /// each passed. `remedy` ends the message when the ranks agree up to the first comma. Since every
  /// operation opens with this one exchange, ranks that have gone different ways find out.
  void require_same(std::string_view operation, std::string_view remedy = {});

  /// How many have been opened.
  [[nodiscard]] int64_t operations() const { return operations_; }

  /// Has `require_same` call this first. It is for work that other ranks may need of this one
  /// before they can arrive.
  void before_each_operation(std::function<void()> work) { before_operation_ = std::move(work); }

  enum class Settlement : std::uint8_t { Refuse, GoAhead, Retry };
  /// Has `require_same` ask this, on all ranks, before it throws. It gets every rank's operation,
  /// and may let some ranks go ahead while the others try again.
  void on_mismatch(std::function<Settlement(const std::vector<std::string>&)> settle) {
    settle_ = std::move(settle);
  }

  /// Every rank's bytes, of any lengths.
  std::vector<std::string> all_gather_bytes(std::string_view bytes);
  std::string broadcast_bytes(std::string bytes, int root);
  void send_bytes(std::string bytes, int destination);
  void start_send_bytes(std::string bytes, int destination);
  std::string receive_bytes(int source);
  std::vector<int64_t> all_gather_number(int64_t number);
  double all_reduce_number(double number, ReduceOp op);

 protected:
  /// Collective. That of the group which `split` makes.
  Membership split_membership(int color);
  /// Waits through the watch. After a failure it refuses to, since the ranks are out of step.
  void wait_for(const std::function<bool()>& ready, std::span<const int> awaited,
                const std::atomic<bool>* cancelled);
  void require_in_step() const;

 private:
  Membership membership_;
  bool is_out_of_step_ = false;
  int64_t operations_ = 0;
  std::function<void()> before_operation_;
  std::function<Settlement(const std::vector<std::string>&)> settle_;
  at::Tensor staging_;
};

/// The group of this process alone.
std::shared_ptr<Communicator> make_single_communicator();

/// Throws unless `all_reduce` takes this tensor.
void check_reducible(const at::Tensor& tensor, ReduceOp op);

/// A byte tensor over a string's memory, which must outlive it.
at::Tensor as_tensor(std::string& bytes);

}  // namespace accel::detail
