#include <accel/processes.hpp>

#include <c10/util/Type.h>

#include <iostream>

#include "api/runtime.hpp"
#include "base/console.hpp"
#include "base/integers.hpp"
#include "checkpoint/verdict.hpp"
#include "comm/comparison.hpp"
#include "comm/differentiable.hpp"
#include "data/metrics.hpp"
#include "state/connection.hpp"

namespace accel::detail {
namespace {

bool wants_gradients(const Leaves& leaves) {
  return at::GradMode::is_enabled() &&
         std::ranges::any_of(leaves.tensors, &at::Tensor::requires_grad);
}

bool all_want_gradients(Communicator& ranks, const Leaves& leaves) {
  ranks.require_same("gather()");
  return ranks.all_reduce_number(wants_gradients(leaves) ? 1 : 0, ReduceOp::Min) > 0;
}

// Scales each rank's values so that the plain mean over the ranks is the mean over their samples.
void weigh_by_rows(const Leaves& leaves, const BatchInHand& batch) {
  for (at::Tensor* tensor : leaves.tensors) {
    if (!tensor->is_floating_point()) continue;
    *tensor = batch.rows > 0 ? *tensor * (static_cast<double>(batch.rows) / batch.mean_rows)
                             : tensor->masked_fill(at::ones_like(*tensor, at::kBool), 0);
  }
}

void sum_models_once(const Job& job, const Leaves& leaves) {
  reduce(*job.groups.batch, leaves, ReduceOp::Sum);
  job.groups.model->require_same(describe_call("reduce()", leaves));
  for (const at::Tensor* sum : leaves.tensors) {
    constexpr int roundings = 1024;
    if (find_rank_apart(*job.groups.model, *sum, roundings)) {
      fail(
          "reduce() counts the ranks that divide one model once, since they share a batch, but "
          "they passed different values. To add up a value of each rank's own, use gather().");
    }
    job.groups.model->broadcast(*sum, 0);
  }
}

}  // namespace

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
  std::exception_ptr error;
  try {
    if (goes_first) work();
  } catch (const Mismatch&) {
    throw;  // The other ranks have thrown it too, and no longer wait.
  } catch (const RankLost&) {
    throw;
  } catch (...) {
    error = std::current_exception();
  }
  on_all_ranks(*runtime_->job.world, "main_process_first()", [&] {
    if (error) std::rethrow_exception(error);
  });
  if (!goes_first) work();
}

std::vector<int64_t> Processes::own_items(int64_t count, SplitOptions options) const {
  runtime_->passes->forget_tallies();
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

Processes::Choice Processes::real_results(int64_t count) const {
  runtime_->passes->require_all_ranks("gather_for_metrics()");
  return detail::real_results(*runtime_->passes, count);
}

Processes::Choice Processes::order_of_results(const std::vector<int64_t>& counts) const {
  return detail::order_of_results(*runtime_->passes, counts);
}

void Processes::gather_leaves(const Leaves& leaves) const {
  const Job& job = runtime_->job;
  const bool counts_models_once =
      job.groups.model->size() > 1 && all_want_gradients(*job.world, leaves);
  const HeldBatch* batch = runtime_->passes->newest_batch();
  for (at::Tensor* tensor : leaves.tensors) {
    if (batch != nullptr && batch->facts.padding_rows > 0 && tensor->dim() > 0)
      *tensor = tensor->narrow(0, 0, batch->facts.real_among(tensor->size(0)));
  }
  if (wants_gradients(leaves)) runtime_->step->batch_group()->may_have_mixed = true;
  detail::gather(counts_models_once ? job.groups.batch : job.world, leaves,
                 runtime_->passes->has_uneven_batch() ? FreeSizes::First : FreeSizes::None);
}

void Processes::gather_leaves_for_metrics(const Leaves& leaves) const {
  runtime_->passes->require_all_ranks("gather_for_metrics()");
  detail::gather_for_metrics(*runtime_->job.groups.batch, *runtime_->passes, leaves,
                             runtime_->about_row_lengths);
}

void Processes::reduce_leaves(const Leaves& leaves, Reduction reduction) const {
  const Job& job = runtime_->job;
  const HeldBatch* batch = runtime_->passes->newest_batch();
  if (reduction == Reduction::Mean && batch != nullptr && batch->facts.is_uneven)
    weigh_by_rows(leaves, batch->facts);
  if (wants_gradients(leaves)) runtime_->step->batch_group()->may_have_mixed = true;
  std::vector<at::Tensor> inputs;
  inputs.reserve(leaves.tensors.size());
  for (const at::Tensor* tensor : leaves.tensors) inputs.push_back(*tensor);

  if (reduction == Reduction::Sum && job.groups.model->size() > 1) {
    sum_models_once(job, leaves);
  } else {
    detail::reduce(*job.world, leaves, reduce_op(reduction));
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    at::Tensor& result = *leaves.tensors[index];
    result = attach_reduction(job.groups.batch, result, inputs[index], reduce_op(reduction));
  }
}

void Processes::broadcast_leaves(const Leaves& leaves, int root) const {
  detail::broadcast(*runtime_->job.world, leaves, root);
}

void Processes::pad_leaves(const Leaves& leaves, const PadOptions& options) const {
  detail::pad_across_processes(*runtime_->job.world, leaves, options);
}

std::vector<std::string> Processes::gather_bytes(std::string_view bytes, const std::type_info& type,
                                                 Among among) const {
  Communicator& ranks =
      among == Among::AllRanks ? *runtime_->job.world : *runtime_->job.groups.batch;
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
