#include "foreign/trainer.hpp"

#include <torch/csrc/jit/serialization/import.h>

#include "api/runtime.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "checkpoint/verdict.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using Module = std::variant<ExportedModel, torch::jit::Module>;

Module load_module(const std::filesystem::path& file, const ExportedModelOptions& options) {
  if (file.extension() == ".pt2") return ExportedModel(file, options);
  if (options.allow_eval_mode || !options.eval_program.empty())
    fail("eval_program and allow_eval_mode are only for a model in a .pt2 file");
  try {
    return torch::jit::load(file.string(), at::kCPU);
  } catch (const c10::Error& error) {
    fail(
        "cannot load {} as TorchScript: {}. The name of a file from torch.export must end in .pt2.",
        printable(file.string()), printable(error.msg()));
  }
}

std::vector<at::Tensor> weights_of(const Module& module) {
  if (const auto* exported = std::get_if<ExportedModel>(&module)) return (*exported)->parameters();
  std::vector<at::Tensor> weights;
  // TorchScript lists a tied weight under each of its names.
  std::unordered_set<void*> seen;
  for (const at::Tensor& weight : std::get<torch::jit::Module>(module).parameters()) {
    if (seen.insert(identity(weight)).second) weights.push_back(weight);
  }
  return weights;
}

at::Tensor first_tensor(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  if (value.isTuple() && !value.toTupleRef().elements().empty())
    return first_tensor(value.toTupleRef().elements()[0]);
  if (value.isList() && !value.toListRef().empty()) return first_tensor(value.toListRef()[0]);
  fail("the model must return a tensor, or a tuple or list that starts with one");
}

double mean_over_ranks(const at::Tensor& loss, double count) {
  // A mean over no items is NaN.
  const at::Tensor sums = at::tensor({count > 0 ? loss.item<double>() * count : 0, count});
  live_runtime()->job.groups.batch->all_reduce(sums, ReduceOp::Sum);
  const auto* values = sums.const_data_ptr<double>();
  return values[0] / values[1];
}

}  // namespace

void require_on_all_ranks(std::string_view call, c10::function_ref<void()> work) {
  on_all_ranks(*live_runtime()->job.world, call, work);
}

Trainer::Trainer(Accelerator& accelerator, const std::filesystem::path& model_file,
                 std::string_view config)
    : accelerator_(accelerator) {
  Module module = ExportedModel(nullptr);
  require_on_all_ranks("accel_trainer_create()", [&] {
    config_ = read_trainer_config(config);
    module = load_module(model_file, config_.exported);
    const auto weights = weights_of(module);
    const auto floating = std::ranges::find_if(weights, &at::Tensor::is_floating_point);
    if (floating != weights.end()) dtype_ = floating->scalar_type();
    if (config_.make_optimizer) optimizer_ = config_.make_optimizer(weights);
    if (config_.make_schedule) schedule_ = config_.make_schedule(*optimizer_);
  });
  std::visit(
      [&](auto& loaded) {
        if (!optimizer_) {
          model_ = std::make_unique<Model>(accelerator.prepare(loaded));
          return;
        }
        auto [model, optimizer] = accelerator.prepare(loaded, *optimizer_);
        model_ = std::make_unique<Model>(std::move(model));
        prepared_optimizer_ = std::move(optimizer);
      },
      module);
  if (schedule_) prepared_schedule_ = accelerator.prepare(*schedule_);
}

bool Trainer::is_pipelined() const { return accelerator_.state().mesh.size(Axis::Pipeline) > 1; }

void Trainer::set_training(bool trains) {
  if (is_training_ != trains) std::visit([&](const auto& model) { model->train(trains); }, *model_);
  is_training_ = trains;
}

// Simulations mostly compute in float64, and their models in float32.
Trainer::Inputs Trainer::for_model(Inputs inputs, bool copies) const {
  for (at::Tensor& input : inputs) {
    input =
        input.to(accelerator_.device(), input.is_floating_point() ? dtype_ : input.scalar_type(),
                 /*non_blocking=*/false, copies);
  }
  return inputs;
}

at::Tensor Trainer::call_model(const Inputs& inputs) {
  if (const auto* exported = std::get_if<0>(model_.get())) return (*exported)(inputs);
  return first_tensor(std::get<1>(*model_)(std::vector<c10::IValue>(inputs.begin(), inputs.end())));
}

at::Tensor Trainer::run_pipeline(const Batch& batch, const ConfiguredLoss& loss) {
  if (const auto* exported = std::get_if<0>(model_.get()))
    return accelerator_.pipeline_step(*exported, batch, loss.compute, {.weight = loss.count});
  if (batch.data.size() != 1)
    fail("under pp_size a TorchScript model takes one input. Export the model to pass several.");
  return accelerator_.pipeline_step(std::get<1>(*model_),
                                    torch::data::Example<>(batch.data[0], batch.target),
                                    loss.compute, {.weight = loss.count});
}

const ConfiguredLoss& Trainer::loss() const {
  if (!config_.loss.compute) fail("the trainer's config has no loss. Add a line like `loss: mse`.");
  return config_.loss;
}

void Trainer::require_optimizer() const {
  if (!optimizer_)
    fail("the trainer's config has no optimizer. Add a line like `optimizer: adam`.");
}

void Trainer::step() {
  if (prepared_optimizer_) prepared_optimizer_->step();
  if (prepared_schedule_) prepared_schedule_->step();
  if (prepared_optimizer_) prepared_optimizer_->zero_grad();
  ++steps;
}

double Trainer::train(const Inputs& inputs, const at::Tensor& target) {
  require_optimizer();
  set_training(true);
  open_output_.reset();
  const at::AutoGradMode with_gradients(true);
  const Batch batch{for_model(inputs), target.to(accelerator_.device())};
  // A batch that the model refuses must not count as a micro-batch.
  at::Tensor mean;
  if (!is_pipelined()) mean = loss().compute(call_model(batch.data), batch.target);
  const double count = loss().count(target);
  const auto micro_batch = accelerator_.accumulate();
  if (is_pipelined()) {
    mean = run_pipeline(batch, loss());
  } else {
    accelerator_.backward(mean, count);
  }
  step();
  return mean_over_ranks(mean, count);
}

double Trainer::evaluate(const Inputs& inputs, const at::Tensor& target) {
  set_training(false);
  const at::NoGradGuard no_gradients;
  const Batch batch{for_model(inputs), target.to(accelerator_.device())};
  const at::Tensor mean = is_pipelined() ? run_pipeline(batch, loss())
                                         : loss().compute(call_model(batch.data), batch.target);
  return mean_over_ranks(mean, loss().count(target));
}

at::Tensor Trainer::predict(const Inputs& inputs) {
  set_training(false);
  const at::NoGradGuard no_gradients;
  return is_pipelined() ? predict_in_pipeline(for_model(inputs)) : call_model(for_model(inputs));
}

// Only the last stage sees the outputs, one micro-batch at a time, as the arguments of a loss.
at::Tensor Trainer::predict_in_pipeline(const Inputs& inputs) {
  std::map<int64_t, at::Tensor> by_first_row;
  const auto keep = [&](const at::Tensor& output, const at::Tensor& rows) {
    by_first_row[rows.numel() > 0 ? rows[0].item<int64_t>() : 0] = output;
    return at::zeros({}, output.options());
  };
  run_pipeline({inputs, at::arange(inputs.at(0).size(0))}, {.compute = keep});
  std::vector<at::Tensor> parts;
  parts.reserve(by_first_row.size());
  for (const auto& [row, output] : by_first_row) parts.push_back(output.cpu());
  Communicator& stages = *live_runtime()->job.groups.pipeline;
  return at::cat(
      decode<std::vector<at::Tensor>>(stages.broadcast_bytes(encode(parts), stages.size() - 1)));
}

at::Tensor Trainer::forward(const Inputs& inputs) {
  require_optimizer();
  if (is_pipelined()) {
    fail(
        "under pp_size, forward and backward interleave, so the trainer must know the loss. Use "
        "accel_trainer_train(), or split the model by tp_size or sharding.");
  }
  set_training(true);
  open_output_.reset();
  const at::AutoGradMode with_gradients(true);
  // Backward reads the inputs, and the host may have changed them by then.
  open_output_ = call_model(for_model(inputs, /*copies=*/true));
  return open_output_;
}

void Trainer::backward(const at::Tensor& gradient) {
  set_training(true);
  const at::AutoGradMode with_gradients(true);
  const at::Tensor output = std::exchange(open_output_, {});
  const auto micro_batch = accelerator_.accumulate();
  accelerator_.backward(output.reshape(-1), gradient.to(output.options()).reshape(-1));
  step();
}

void Trainer::save_model(const std::filesystem::path& folder) {
  std::visit([&](const auto& model) { accelerator_.save_model(model, folder); }, *model_);
}

void Trainer::load_model(const std::filesystem::path& path) {
  open_output_.reset();
  std::visit([&](const auto& model) { load_checkpoint_in_model(model, path); }, *model_);
}

}  // namespace accel::detail
