// The oracle: the loop that a LibTorch user writes to accumulate gradients in one process.
#include <ATen/autocast_mode.h>
#include <fmt/format.h>

#include "drawn/objects.hpp"
#include "drawn/runs.hpp"

namespace accel::tests::drawn {
namespace {

Forward plain_forward(const std::shared_ptr<Mlp>& model, PrecisionType precision) {
  return [=](const at::Tensor& input) {
    at::autocast::set_autocast_enabled(at::kCPU, precision != PrecisionType::NO);
    at::autocast::set_autocast_dtype(at::kCPU,
                                     precision == PrecisionType::FP16 ? at::kHalf : at::kBFloat16);
    const at::Tensor output = model->forward(input);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    return output.to(input.scalar_type());
  };
}

class PlainRun {
 public:
  PlainRun(const Program& program, double loss_factor)
      : program_(program), objects_(program, 0), loss_factor_(loss_factor) {
    const PrecisionType precision = program.mixed_precision();
    objects_.call_net = plain_forward(objects_.net, precision);
    objects_.call_critic = plain_forward(objects_.critic, precision);
    objects_.call_average = plain_forward(
        objects_.average, program.average == Average::Registered ? PrecisionType::NO : precision);
    measure_movement();
  }

  Expected run() {
    for (const MicroBatch& batch : program_.micro_batches) {
      train(batch);
      measure_movement();
      for (size_t index = 0; const Action& action : batch.then) act(action, batch, index++);
      ++position_;
    }
    expect_weights("at the end");
    return expected_;
  }

 private:
  struct Track {
    at::Tensor tensor;
    at::Tensor last_value;
    double distance = 0;
  };

  void train(const MicroBatch& batch) {
    const auto samples = at::arange(batch.first_sample, batch.first_sample + batch.samples);
    const double share = batch.share * loss_factor_;
    if (batch.opens && program_.clears_first) clear();
    const at::Tensor prediction = objects_.predict(samples);
    if (objects_.critic) {
      for (const auto& term : objects_.critic_loss(prediction, samples)) (term * share).backward();
      if (batch.closes && batch.ending != Ending::SkipAndClear) update(*objects_.critic, "critic");
      set_trainable(*objects_.critic, false);
    }
    for (const auto& term : objects_.loss(prediction, samples)) (term * share).backward({}, true);
    if (objects_.critic) set_trainable(*objects_.critic, true);
    expect("the type of the activations", at::tensor(static_cast<int>(objects_.net->computed_in)));
    if (!batch.closes) return;

    if (batch.ending == Ending::Step) {
      update(*objects_.net, "model");
      if (objects_.scheduler) objects_.scheduler->step();
    }
    if (!program_.clears_first && batch.ending != Ending::SkipAndKeep) clear();
    if (objects_.average) objects_.update_average();
  }

  void update(const Mlp& model, const char* name) {
    using namespace torch::nn::utils;
    const auto weights = objects_.weights_of(model);
    if (program_.clipping == Clipping::Value) clip_grad_value_(weights, value_limit);
    if (program_.clipping == Clipping::Norm || program_.clipping == Clipping::MaxNorm) {
      const double order = program_.clipping == Clipping::Norm ? 2 : INFINITY;
      const double norm = clip_grad_norm_(weights, max_norm, order);
      expect(fmt::format("the {}'s gradient norm", name), at::tensor(norm, at::kDouble), norm);
    }
    for (size_t index = 0; index < objects_.optimizers.size(); ++index) {
      if (objects_.critic && (index == 1) != (&model == objects_.critic.get())) continue;
      std::vector<at::Tensor> own;
      for (const auto& group : objects_.optimizers[index]->param_groups())
        own.insert(own.end(), group.params().begin(), group.params().end());
      if (program_.clipping == Clipping::ByOption) clip_grad_norm_(own, max_norm);
      objects_.optimizers[index]->step();
    }
  }

  void clear() const {
    if (program_.clearing == Clearing::Module) {
      objects_.net->zero_grad();
      if (objects_.critic) objects_.critic->zero_grad();
      return;
    }
    for (const auto& optimizer : objects_.optimizers)
      optimizer->zero_grad(program_.clearing == Clearing::Optimizer);
  }

  void act(const Action& action, const MicroBatch& batch, size_t index) {
    using enum Action::Kind;
    objects_.apply(action, 0);
    measure_movement();
    if (action.kind == Evaluate || action.kind == EvaluateOnOneRank) {
      const at::Tensor output = objects_.evaluate();
      expect(fmt::format("the output in action {}", index), output, output.norm().item<double>());
    } else if (action.kind == ReadWeights) {
      expect_weights(fmt::format("in micro-batch {:2}, action {}", position_, index));
    } else if (action.kind == Restart && batch.closes) {
      // A new process has no gradients.
      objects_.net->zero_grad();
      for (const auto& optimizer : objects_.optimizers) optimizer->zero_grad();
    }
  }

  void measure_movement() {
    const auto measure = [&](const std::string& name, const at::Tensor& tensor) {
      Track& track = tracks_[name];
      const at::Tensor value = tensor.detach().to(at::kDouble, false, /*copy=*/true);
      const bool is_known = track.tensor.is_same(tensor);
      track = {tensor, value,
               is_known ? track.distance + value.dist(track.last_value).item<double>() : 0};
    };
    for (const auto& [prefix, model] : {std::pair("model.", objects_.net),
                                        {"critic.", objects_.critic},
                                        {"average.", objects_.average}}) {
      if (!model) continue;
      for (const auto& item : model->named_parameters()) measure(prefix + item.key(), item.value());
      for (const auto& item : model->named_buffers()) measure(prefix + item.key(), item.value());
    }
    if (objects_.gain.defined()) measure("model.gain", objects_.gain);
  }

  // A gradient's terms may cancel while their rounding errors do not. So a tensor that has moved at
  // all is held to no less than a part of the movement of its model's weights.
  void expect_weights(const std::string& when) {
    const auto model_of = [](const std::string& name) { return name.substr(0, name.find('.')); };
    std::map<std::string, double> farthest;
    for (const auto& [name, track] : tracks_) {
      double& distance = farthest[model_of(name)];
      if (name.ends_with("weight")) distance = std::max(distance, track.distance);
    }
    for (const auto& [name, track] : tracks_) {
      const double least = track.distance > 0 ? farthest[model_of(name)] / 2 : 0;
      expected_[fmt::format("{}: {}", when, name)] = {track.last_value,
                                                      std::max(track.distance, least)};
    }
  }

  void expect(std::string_view what, const at::Tensor& value, double scale = 0) {
    expected_[fmt::format("in micro-batch {:2}: {}", position_, what)] = {value, scale};
  }

  const Program& program_;
  Objects objects_;
  double loss_factor_;
  size_t position_ = 0;
  std::map<std::string, Track> tracks_;
  Expected expected_;
};

}  // namespace

Expected run_in_plain_libtorch(const Program& program, double loss_factor) {
  return PlainRun(program, loss_factor).run();
}

}  // namespace accel::tests::drawn
