#include "training/join.hpp"

#include <accel/detail/codec.hpp>

#include "base/report.hpp"
#include "comm/watch/diagnosis.hpp"

namespace accel::detail {
namespace {

std::string call_name(const TrainingCall& call) {
  constexpr std::array names{"accumulate()",       "backward()",       "clip_grad_norm_()",
                             "clip_grad_value_()", "optimizer.step()", "optimizer.zero_grad()",
                             "scheduler.step()",   "should_stop()",    "save_state()"};
  const char* name = names.at(static_cast<size_t>(call.kind));
  return call.object == 0 ? name : fmt::format("{} of prepared object #{}", name, call.object);
}

}  // namespace

const TrainingCall& Join::announce(const TrainingCall& own) {
  if (!is_following_) exchange(&own);
  return agreed_;
}

const TrainingCall* Join::follow() {
  is_following_ = true;
  return exchange(nullptr) ? &agreed_ : nullptr;
}

bool Join::exchange(const TrainingCall* own) {
  ranks_.require_same("a training call or the end of join_uneven_inputs()");
  const auto posted = ranks_.all_gather_bytes(own != nullptr ? encode(*own) : "");
  std::map<int, std::string> names;
  bool differ = false;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (posted[rank].empty()) continue;
    const auto call = decode<TrainingCall>(posted[rank]);
    if (names.empty()) std::tie(agreed_, leader_) = std::pair(call, rank);
    names[rank] = call_name(call);
    differ = differ || names[rank] != names[leader_];
    // An epoch's end closes the window only when it has come for every rank.
    if (call.kind != TrainingCall::Kind::ZeroGrad) agreed_.flag = agreed_.flag && call.flag;
  }
  if (!differ) return !names.empty();
  const auto places = ranks_.all_gather_bytes(Whereabouts::now().text());
  for (auto& [rank, name] : names) name += places[rank];
  fail(
      "the ranks' calls inside join_uneven_inputs() do not match\n{}Ranks that still have data "
      "must make the same calls in the same order.",
      lines_by_rank(names));
}

}  // namespace accel::detail
