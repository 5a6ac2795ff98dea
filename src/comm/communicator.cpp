#include "comm/communicator.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

#include "base/fingerprint.hpp"
#include "base/report.hpp"
#include "comm/watch/diagnosis.hpp"
#include "torch_internals/profiler.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

std::string_view name_of(std::string_view operation) {
  return operation.substr(0, operation.find(','));
}

// Shortens a long description to the chunk around `position`.
std::string excerpt(std::string_view text, size_t position) {
  constexpr size_t reach = 80;
  const size_t begin = position > 2 * reach ? position - reach : 0;
  const size_t end = std::max(position, reach) + reach;
  return fmt::format("{}{}{}", begin > 0 ? fmt::format("{}, ...", name_of(text)) : "",
                     text.substr(begin, end - begin), end < text.size() ? "..." : "");
}

std::string list_by_rank(const std::vector<std::string>& operations,
                         const std::vector<std::string>& places, std::span<const int> job_ranks) {
  size_t first_difference = std::string::npos;
  for (const std::string& operation : operations) {
    if (operation == operations[0]) continue;
    const auto common = std::ranges::mismatch(operation, operations[0]).in1 - operation.begin();
    first_difference = std::min(first_difference, static_cast<size_t>(common));
  }
  std::map<int, std::string> texts;
  for (size_t rank = 0; rank < operations.size(); ++rank) {
    texts[job_ranks[rank]] = excerpt(operations[rank], first_difference) + places[rank];
  }
  return lines_by_rank(texts);
}

class SingleCommunicator final : public Communicator {
 public:
  SingleCommunicator() : Communicator(Membership()) {}

  [[nodiscard]] std::string transport() const override { return "none"; }
  void barrier() override {}
  void all_reduce(const at::Tensor& tensor, ReduceOp op) override { check_reducible(tensor, op); }
  void broadcast(const at::Tensor& /*tensor*/, int /*root*/) override {}
  void all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    whole.view(-1).copy_(part.view(-1));
  }
  void all_to_all(const at::Tensor& received, const at::Tensor& sent) override {
    all_gather(received, sent);
  }
  void send(const at::Tensor& /*tensor*/, int destination) override {
    fail("cannot send to rank {}: this is the only process", destination);
  }
  void receive(const at::Tensor& /*tensor*/, int source) override {
    fail("cannot receive from rank {}: this is the only process", source);
  }
  std::shared_ptr<Communicator> split(int /*color*/) override { return make_single_communicator(); }
};

}  // namespace

Membership Membership::of_job(int rank, int ranks, std::shared_ptr<Watch> watch) {
  std::vector<int> all(ranks);
  std::iota(all.begin(), all.end(), 0);  // NOLINT(*-use-ranges): not before C++23.
  return {.rank = rank, .job_ranks = std::move(all), .watch = std::move(watch)};
}

std::shared_ptr<Communicator> make_single_communicator() {
  return std::make_shared<SingleCommunicator>();
}

void check_reducible(const at::Tensor& tensor, ReduceOp op) {
  const auto dtype = tensor.scalar_type();
  const bool real =
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
  const bool integer = dtype == at::kByte || dtype == at::kChar || dtype == at::kShort ||
                       dtype == at::kInt || dtype == at::kLong;
  if (real || (integer && op != ReduceOp::Mean)) return;
  fail("cannot {} {} across ranks. Convert it to float32 first.",
       op == ReduceOp::Mean ? "average" : "reduce", describe(tensor));
}

at::Tensor as_tensor(std::string& bytes) {
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
}

at::Tensor Communicator::allocate(int64_t count, at::ScalarType dtype) {
  return at::zeros({count}, dtype);
}

void Communicator::average_rows(const at::Tensor& own, const at::Tensor& rows) {
  all_reduce(rows, ReduceOp::Mean);
  own.copy_(rows[rank()]);
}

Membership Communicator::split_membership(int color) {
  Membership part{.job_ranks = {}, .watch = membership_.watch};
  const auto colors = all_gather_number(color);
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) part.rank = static_cast<int>(part.job_ranks.size());
    if (colors[other] == color) part.job_ranks.push_back(membership_.job_ranks[other]);
  }
  return part;
}

void Communicator::stream(Pattern pattern, int64_t bytes, Fill fill, Take take) {
  constexpr int64_t staging_bytes = int64_t{4} << 20;
  constexpr int64_t least_per_row = int64_t{64} << 10;
  const int64_t most = std::max(round_up(staging_bytes / size(), 64), least_per_row);
  if (!staging_.defined()) staging_ = at::zeros({2, most * size()}, at::kByte);
  for (int64_t begin = 0; begin < bytes; begin += most) {
    const Range chunk{.begin = begin, .end = std::min(bytes, begin + most)};
    const auto rows = staging_.narrow(1, 0, chunk.size() * size()).unflatten(1, {size(), -1});
    if (pattern == Pattern::AllGather) {
      fill(rank(), chunk, rows[0][0]);
      all_gather(rows[1], rows[0][0]);
    } else {
      for (int other = 0; other < size(); ++other) {
        if (other != rank()) fill(other, chunk, rows[0][other]);
      }
      all_to_all(rows[1], rows[0]);
    }
    take(chunk, rows[1].unbind());
  }
}

Vote Communicator::tally(Vote own) {
  if (size() == 1) return own;
  constexpr int64_t bytes = sizeof own;
  std::vector<Vote> votes(size());
  all_gather(at::from_blob(votes.data(), {bytes * size()}, at::kByte),
             at::from_blob(&own, {bytes}, at::kByte));
  for (const Vote& vote : std::span(votes).subspan(1)) votes[0].add(vote);
  return votes[0];
}

Vote Communicator::require_same(std::string_view operation, std::string_view remedy, Vote own) {
  ++operations_;
  if (size() == 1) return meet_ ? meet_(own) : own;
  const Span span(Phase::Communication, name_of(operation));
  watch().note(name_of(operation));
  own.operation = text_fingerprint(operation);
  std::vector<std::string> operations;
  for (;; ++operations_) {
    const Vote all = meet_ ? meet_(own) : tally(own);
    watch().note_meeting();
    if (all.operation != Vote::differs) return all;
    operations = all_gather_bytes(operation);
    const Settlement settlement = settle_ ? settle_(operations) : Settlement::Refuse;
    if (settlement == Settlement::GoAhead) return own;
    if (settlement == Settlement::Refuse) break;
  }

  const auto places = all_gather_bytes(Whereabouts::now().text());
  const bool same_call = std::ranges::all_of(
      operations, [&](const auto& other) { return name_of(other) == name_of(operation); });
  const auto message = fmt::format(
      "{} (collective #{}) does not match across ranks\n{}{}", name_of(operation), operations_,
      list_by_rank(operations, places, membership_.job_ranks),
      same_call && !remedy.empty() ? remedy
                                   : "Every rank must make the same calls in the same order.");
  throw Mismatch(labelled(message), operations);
}

std::vector<int64_t> Communicator::all_gather_number(int64_t number) {
  std::vector<int64_t> numbers(size());
  all_gather(at::from_blob(numbers.data(), {size()}, at::kLong),
             at::from_blob(&number, {1}, at::kLong));
  return numbers;
}

double Communicator::all_reduce_number(double number, ReduceOp op) {
  all_reduce(at::from_blob(&number, {1}, at::kDouble), op);
  return number;
}

std::vector<std::string> Communicator::all_gather_bytes(std::string_view bytes) {
  const auto lengths = all_gather_number(std::ssize(bytes));
  const auto longest = static_cast<size_t>(std::ranges::max(lengths));
  std::string padded(bytes);
  padded.resize(longest);
  std::string whole(longest * size(), '\0');
  all_gather(as_tensor(whole), as_tensor(padded));
  std::vector<std::string> parts;
  parts.reserve(lengths.size());
  for (const int64_t length : lengths)
    parts.push_back(whole.substr(parts.size() * longest, length));
  return parts;
}

std::string Communicator::broadcast_bytes(std::string bytes, int root) {
  int64_t length = std::ssize(bytes);
  broadcast(at::from_blob(&length, {1}, at::kLong), root);
  bytes.resize(length);
  broadcast(as_tensor(bytes), root);
  return bytes;
}

void Communicator::start_send_bytes(std::string bytes, int destination) {
  int64_t length = std::ssize(bytes);
  start_send(at::from_blob(&length, {1}, at::kLong).clone(), destination);
  start_send(as_tensor(bytes).clone(), destination);
}

void Communicator::send_bytes(std::string bytes, int destination) {
  start_send_bytes(std::move(bytes), destination);
  finish_sends();
}

std::string Communicator::receive_bytes(int source) {
  // Tensors that own their memory, since a transfer that times out keeps its buffer.
  const auto length = at::zeros({1}, at::kLong);
  receive(length, source);
  const auto bytes = at::zeros({length.item<int64_t>()}, at::kByte);
  receive(bytes, source);
  return {static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()};
}

}  // namespace accel::detail
