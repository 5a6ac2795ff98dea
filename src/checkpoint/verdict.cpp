#include "checkpoint/verdict.hpp"

#include "formats/files.hpp"

namespace accel::detail {

void Verdict::attempt(c10::function_ref<void()> work) {
  if (error_) return;
  try {
    work();
  } catch (const RankLost&) {
    throw;  // There is nobody left to agree with.
  } catch (const std::exception& error) {
    error_ = std::current_exception();
    message_ = without_label(error.what());
    is_damage_ = dynamic_cast<const Damage*>(&error) != nullptr;
  } catch (...) {
    error_ = std::current_exception();
    message_ = "an unknown exception";
  }
}

void Verdict::settle(Communicator& ranks, std::string_view call) const {
  enum Outcome : std::uint8_t { Fine, Damaged, Failed };
  const Outcome own = error_ && !is_damage_ ? Failed : static_cast<Outcome>(is_damage_);
  ranks.require_same(fmt::format("the outcome of {}", call));
  const auto outcomes = ranks.all_gather_number(own);
  const auto worst = std::ranges::max_element(outcomes);
  if (*worst == Fine) return;
  const int first = static_cast<int>(worst - outcomes.begin());
  const std::string message = ranks.broadcast_bytes(message_, first);
  if (own == *worst) std::rethrow_exception(error_);
  const std::string text = fmt::format("{} failed on rank {}: {}", call, first, message);
  if (*worst == Damaged) throw Damage(text);
  throw_error(text);
}

void on_all_ranks(Communicator& ranks, std::string_view call, c10::function_ref<void()> work) {
  Verdict verdict;
  verdict.attempt(work);
  verdict.settle(ranks, call);
}

}  // namespace accel::detail
