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
#include "comm/vote.hpp"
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

/// A group of ranks and the transport between them, like a `ProcessGroup`.
///
/// Except for `send` and `receive`, all ranks make the same calls in the same order, with tensors
/// of the same dtype and size; `require_same` checks that. Tensors are contiguous, and in host
/// memory unless it is a communicator for GPUs. Calls block, and throw `RankLost` when another rank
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
  /// Must not be called in a single-process job, which has no watch.
  [[nodiscard]] Watch& watch() const { return *membership_.watch; }

  /// The transport's name in messages, such as "MPI" or "shared windows".
  [[nodiscard]] virtual std::string transport() const = 0;

  virtual void barrier() = 0;

  /// Adds up the ranks' votes in a fixed order. Most code should call `require_same` instead.
  virtual Vote tally(Vote own);

  /// Reduces in place. All ranks get the same bits, and so does a rerun. Takes integers (but not
  /// for `Mean`) and real floating types; 16-bit ones are added up in float32, except by NCCL.
  virtual void all_reduce(const at::Tensor& tensor, ReduceOp op) = 0;

  /// A reduce-scatter: `own` gets the mean over the ranks of `rows[rank()]`. `rows` has `size()`
  /// rows of real numbers, and is overwritten.
  virtual void average_rows(const at::Tensor& own, const at::Tensor& rows);

  virtual void broadcast(const at::Tensor& tensor, int root) = 0;

  /// `whole` has `size()` times the elements of `part`, in rank order.
  virtual void all_gather(const at::Tensor& whole, const at::Tensor& part) = 0;

  /// Rank r receives `sent[r]` as its `received[rank()]`. Both tensors have `size()` rows.
  virtual void all_to_all(const at::Tensor& received, const at::Tensor& sent) = 0;

  /// Writes a chunk of this rank's bytes for `destination` into `row`.
  using Fill = c10::function_ref<void(int destination, Range bytes, const at::Tensor& row)>;
  /// Reads the same chunk of the bytes that each rank has sent to this one.
  using Take = c10::function_ref<void(Range bytes, std::span<const at::Tensor> rows)>;
  enum class Pattern : std::uint8_t {
    AllGather,  ///< All ranks get the same, and `fill` is told this rank.
    AllToAll,   ///< A rank sends nothing to itself, and its own row has no meaning.
  };
  /// Sends `bytes` bytes to each rank through a buffer of bounded size, in chunks that begin at
  /// multiples of 64. Rows are byte vectors, and valid only during a callback.
  virtual void stream(Pattern pattern, int64_t bytes, Fill fill, Take take);

  /// Tensors between one pair of ranks arrive in order. `send` may block until they are received.
  virtual void send(const at::Tensor& tensor, int destination) = 0;
  virtual void receive(const at::Tensor& tensor, int source) = 0;
  /// Like `send`, but never waits for the receiver if `buffers_sends()`. The tensor must own its
  /// memory, and stay unchanged until `finish_sends`.
  virtual void start_send(const at::Tensor& tensor, int destination) { send(tensor, destination); }
  virtual void finish_sends() {}
  [[nodiscard]] virtual bool buffers_sends() const { return false; }

  /// The group of the ranks that pass the same `color`, which is not negative, in their order here.
  virtual std::shared_ptr<Communicator> split(int color) = 0;
  /// A `split` that takes only tensors in host memory, for use on another thread.
  virtual std::shared_ptr<Communicator> split_for_host(int color) { return split(color); }

  /// A zeroed vector that `all_reduce` handles fastest, whole or in slices; all ranks must then
  /// pass the same slice. It stays valid after the communicator is gone.
  virtual at::Tensor allocate(int64_t count, at::ScalarType dtype);

  /// The ranks that can share memory with this one, if the transport does that.
  virtual HostGroup* host_group() { return nullptr; }

  /// Whether ranks are on several hosts, so that a reduction mostly waits for the network.
  [[nodiscard]] virtual bool spans_hosts() const { return false; }

  /// Whether tensors in host memory cross hosts through the store, which is slow for large ones.
  [[nodiscard]] virtual bool crosses_hosts_by_store() const { return false; }

  /// Whether a collective on GPU tensors returns as soon as it is queued on a stream.
  [[nodiscard]] virtual bool queues_work() const { return false; }

  /// Whether another thread may use a `split` of this communicator at the same time.
  [[nodiscard]] virtual bool allows_threads() const { return true; }

  /// Makes a wait on another thread throw. Any thread may call it; nothing may be called after it.
  virtual void cancel() {}

  /// Begins every collective operation: throws `Mismatch` on all ranks unless all pass the same
  /// `operation`, such as "gather(), float32[8]". The message ends with `remedy` if the texts agree
  /// up to the first comma. Returns the sum of the ranks' votes, which costs no further message.
  Vote require_same(std::string_view operation, std::string_view remedy = {}, Vote own = {});

  /// The number of `require_same` exchanges so far.
  [[nodiscard]] int64_t operations() const { return operations_; }

  /// Makes `require_same` call `meet` in place of `tally`. It can first give other ranks what they
  /// need from this one before they can arrive, such as its shards.
  void meet_through(std::function<Vote(Vote)> meet) { meet_ = std::move(meet); }

  /// Memory on a GPU in which messages are packed. It is undefined unless someone has reserved it.
  [[nodiscard]] at::Tensor& workspace() { return workspace_; }

  enum class Settlement : std::uint8_t { Refuse, GoAhead, Retry };
  /// Sets a function that all ranks call with every rank's operation when `require_same` finds a
  /// mismatch. It may let some ranks go ahead while the others try again.
  void on_mismatch(std::function<Settlement(const std::vector<std::string>&)> settle) {
    settle_ = std::move(settle);
  }

  /// Returns every rank's bytes, whose lengths may differ.
  std::vector<std::string> all_gather_bytes(std::string_view bytes);
  std::string broadcast_bytes(std::string bytes, int root);
  void send_bytes(std::string bytes, int destination);
  void start_send_bytes(std::string bytes, int destination);
  std::string receive_bytes(int source);
  std::vector<int64_t> all_gather_number(int64_t number);
  double all_reduce_number(double number, ReduceOp op);

 protected:
  /// Collective. The membership of the group that `split(color)` makes.
  Membership split_membership(int color);

 private:
  Membership membership_;
  int64_t operations_ = 0;
  std::function<Vote(Vote)> meet_;
  std::function<Settlement(const std::vector<std::string>&)> settle_;
  at::Tensor staging_;
  at::Tensor workspace_;
};

/// The group of this process alone.
std::shared_ptr<Communicator> make_single_communicator();

/// Throws unless `all_reduce` takes this tensor.
void check_reducible(const at::Tensor& tensor, ReduceOp op);

/// A byte tensor over a string's memory, which must outlive it.
at::Tensor as_tensor(std::string& bytes);

}  // namespace accel::detail
