#include "training/batch_size_search.hpp"

#include <algorithm>

namespace accel::detail {
namespace {

constexpr std::string_view succeeded = "find_executable_batch_size(), done";
constexpr std::string_view out_of_memory = "find_executable_batch_size(), out of memory";
constexpr std::string_view failed = "find_executable_batch_size(), failed: ";

bool is_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
      dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) {
    return true;
  }
  // The CPU allocator throws a plain error, and TorchScript rewraps what passes through it.
  const std::string_view message = error.what();
  return std::ranges::any_of(
      std::array{"DefaultCPUAllocator: can't allocate memory", "CUDA out of memory",
                 "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"},
      [&](const char* phrase) { return message.find(phrase) != std::string_view::npos; });
}

bool asks_for_retry(const Mismatch& mismatch) {
  const auto& operations = mismatch.calls();
  return std::ranges::count(operations, out_of_memory) > 0 &&
         std::ranges::none_of(operations,
                              [](const auto& call) { return call.starts_with(failed); });
}

// A rank that runs out of memory says so in place of its next collective. The others meet that in
// whichever collective they reach next, as a mismatch, and so leave `work` too.
bool attempt(Communicator& ranks, const std::function<void()>& work) {
  std::string outcome(succeeded);
  std::exception_ptr error;
  try {
    work();
  } catch (const Mismatch& mismatch) {
    if (!asks_for_retry(mismatch)) throw;
    return false;
  } catch (const std::exception& exception) {
    const std::string_view message = exception.what();
    if (is_out_of_memory(exception)) {
      outcome = out_of_memory;
    } else {
      outcome = fmt::format("{}{}", failed, message.substr(0, message.find('\n')));
      error = std::current_exception();
    }
  }
  try {
    ranks.require_same(outcome);
  } catch (const Mismatch& mismatch) {
    if (asks_for_retry(mismatch)) return false;
    if (!error) throw;
  } catch (const Error&) {
    if (!error) throw;
  }
  if (error) std::rethrow_exception(error);
  return outcome == succeeded;
}

}  // namespace

int64_t search_batch_size(TrainingStep& step, const std::function<void(int64_t)>& work,
                          int64_t first) {
  require_no_model_parallelism(step.job(), "find_executable_batch_size()");
  Communicator& ranks = *step.job().world;
  ranks.require_same(fmt::format("find_executable_batch_size(), from {}", first),
                     "Start from the same size on all ranks.");
  if (first < 1) fail("find_executable_batch_size() cannot start from a size of {}", first);
  constexpr int64_t tenths = 10;
  for (int64_t size = first; size > 0; size -= 1 + ((size - 1) / tenths)) {
    if (attempt(ranks, [&] { work(size); })) return size;
    step.start_afresh();
  }
  fail("find_executable_batch_size() ran out of memory at every size from {} down to 1", first);
}

}  // namespace accel::detail
