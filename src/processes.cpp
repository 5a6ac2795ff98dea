#include <accel/processes.hpp>

#include <c10/util/Type.h>

#include <iostream>

#include "base/console.hpp"
#include "base/integers.hpp"
#include "comm/comparison.hpp"
#include "comm/operations.hpp"
#include "data/metrics.hpp"
#include "runtime.hpp"
#include "state/connection.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {

Processes::Processes(std::unique_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

Processes::~Processes() {
  if (is_forked_child()) std::ignore = runtime_.release();
}

const AcceleratorState& Processes::state() const { return runtime_->job.state; }

void Processes::print_line(std::string_view line) {
  std::cout.flush();
  write_line(stdout, line);
}

void Processes::on_last_process(const std::function<void()>& work) const {
  on_process(num_processes() - 1, work);
}

void Processes::on_process(int process_index, const std::function<void()>& work) const {
  check_root(*runtime_->job.world, "on_process()", process_index);
  if (process_index == this->process_index()) work();
}

void Processes::on_local_process(int local_process_index, const std::function<void()>& work) const {
  check_root(*runtime_->job.world, "on_local_process()", local_process_index);
  if (local_process_index == this->local_process_index()) work();
}

// No rank leaves the comparison before all have entered it.
void Processes::wait_for_everyone(CallSite site) const {
  const AtCallSite here(site);
  runtime_->job.world->require_same("wait_for_everyone()");
}

void Processes::main_process_first(const std::function<void()>& work, CallSite site) const {
  const AtCallSite here(site);
  run_first_on(is_main_process(), work);
}

void Processes::local_main_process_first(const std::function<void()>& work, CallSite site) const {
  const AtCallSite here(site);
  run_first_on(is_local_main_process(), work);
}

void Processes::run_first_on(bool goes_first, const std::function<void()>& work) const {
  Communicator& ranks = *runtime_->job.world;
  std::exception_ptr error;
  std::string reason;
  try {
    if (goes_first) work();
  } catch (const std::exception& exception) {
    error = std::current_exception();
    reason = fmt::format("failed on rank {}: {}", ranks.rank(), exception.what());
  } catch (...) {
    error = std::current_exception();
    reason = fmt::format("failed on rank {}", ranks.rank());
  }
  ranks.require_same("main_process_first()");
  const auto reasons = ranks.all_gather_bytes(reason);
  if (error) std::rethrow_exception(error);
  for (const auto& other : reasons) {
    if (!other.empty()) fail("main_process_first() {}", other);
  }
  if (!goes_first) work();
}

std::vector<int64_t> Processes::own_items(int64_t count, SplitOptions options) const {
  const Mesh& mesh = state().mesh;
  const Range own = even_part(count, mesh.data_size(), mesh.data_rank());
  std::vector<int64_t> items;
  for (int64_t item = own.begin; item < own.end; ++item) items.push_back(item);
  if (options.apply_padding) items.resize(divide_up(count, mesh.data_size()), count - 1);
  return items;
}

at::Tensor Processes::split_rows(const at::Tensor& rows, SplitOptions options) const {
  if (rows.dim() == 0) fail("split_between_processes() cannot split a scalar");
  return rows.index_select(0, at::tensor(own_items(rows.size(0), options)).to(rows.device()));
}

void Processes::set_trigger() { runtime_->trigger = true; }

bool Processes::check_trigger(CallSite site) {
  const AtCallSite here(site);
  Communicator& ranks = *runtime_->job.world;
  ranks.require_same("check_trigger()");
  return ranks.all_reduce_number(std::exchange(runtime_->trigger, false) ? 1 : 0, ReduceOp::Max) >
         0;
}

int64_t Processes::real_results(int64_t results) const {
  const int rank = state().mesh.data_rank();
  const auto keep = detail::real_results(runtime_->passes->innermost().get(), rank, results);
  return keep.empty() ? results : keep[rank];
}

void Processes::gather_leaves(const Leaves& leaves) const {
  detail::gather(*runtime_->job.world, leaves);
}

void Processes::gather_leaves_for_metrics(const Leaves& leaves) const {
  detail::gather_for_metrics(*runtime_->job.data_ranks, runtime_->passes->innermost().get(), leaves,
                             runtime_->about_padded_scalars);
}

void Processes::reduce_leaves(const Leaves& leaves, Reduction reduction) const {
  const Job& job = runtime_->job;
  if (reduction != Reduction::Sum || job.model_ranks->size() == 1)
    return detail::reduce(*job.world, leaves, reduce_op(reduction));
  detail::reduce(*job.data_ranks, leaves, ReduceOp::Sum);
  std::string signature = "reduce()";
  for (const at::Tensor* sum : leaves.tensors) signature += ", " + describe(*sum);
  job.model_ranks->require_same(signature);
  for (const at::Tensor* sum : leaves.tensors) {
    constexpr int roundings = 1024;
    if (find_rank_apart(*job.model_ranks, *sum, roundings)) {
      fail(
          "reduce() counts the ranks that divide one model once, since they share a batch, but "
          "they passed different values. To add up a value of each rank's own, use gather().");
    }
    job.model_ranks->broadcast(*sum, 0);
  }
}

void Processes::broadcast_leaves(const Leaves& leaves, int root) const {
  detail::broadcast(*runtime_->job.world, leaves, root);
}

void Processes::pad_leaves(const Leaves& leaves, const PadOptions& options) const {
  detail::pad_across_processes(
      *runtime_->job.world, leaves,
      {.dim = options.dim, .value = options.pad_index, .in_front = options.pad_first});
}

std::vector<std::string> Processes::gather_bytes(std::string_view bytes, const std::type_info& type,
                                                 Among among) const {
  Communicator& ranks = among == Among::AllRanks ? *runtime_->job.world : *runtime_->job.data_ranks;
  ranks.require_same("gather_object(), " + c10::demangle(type.name()),
                     "Pass the same type on all ranks.");
  return ranks.all_gather_bytes(bytes);
}

std::string Processes::broadcast_bytes(std::string bytes, const std::type_info& type,
                                       int root) const {
  Communicator& ranks = *runtime_->job.world;
  ranks.require_same(
      fmt::format("broadcast_object(), from rank {}, {}", root, c10::demangle(type.name())),
      "Pass the same sender and type on all ranks.");
  check_root(ranks, "broadcast_object()", root);
  return ranks.broadcast_bytes(std::move(bytes), root);
}

}  // namespace accel::detail
