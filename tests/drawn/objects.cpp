#include "drawn/objects.hpp"

#include <ATen/CPUGeneratorImpl.h>

namespace accel::tests::drawn {
namespace {

// Odd sizes make unequal shards.
constexpr int64_t input_width = 3;
constexpr int64_t hidden_width = 5;
constexpr int64_t output_width = 3;

at::ScalarType weight_dtype(const Program& program) {
  return program.is_exact() ? at::kDouble : at::kFloat;
}

torch::nn::Linear make_linear(const Program& program, const torch::nn::LinearOptions& options,
                              const at::Generator& generator) {
  torch::nn::Linear layer(options);
  layer->to(weight_dtype(program));
  for (const at::Tensor& weight : layer->parameters()) weight.detach().uniform_(-.6, .6, generator);
  return layer;
}

at::Tensor targets_for(const at::Tensor& inputs) { return inputs.flip(1).sin() + 1; }

// Adam and RMSprop get a large epsilon, without which they would hide a gradient's scale.
std::unique_ptr<torch::optim::Optimizer> make_optimizer(Rule rule,
                                                        const std::vector<at::Tensor>& weights) {
  using namespace torch::optim;
  switch (rule) {
    case Rule::Sgd:
      return std::make_unique<SGD>(weights, 0.04);
    case Rule::Momentum:
      return std::make_unique<SGD>(weights, SGDOptions(0.02).momentum(0.8).weight_decay(0.02));
    case Rule::Adam:
      return std::make_unique<Adam>(weights, AdamOptions(0.04).eps(0.5).weight_decay(0.02));
    case Rule::AdamW:
      return std::make_unique<AdamW>(weights, AdamWOptions(0.04).eps(0.5).amsgrad(true));
    default:
      return std::make_unique<RMSprop>(weights, RMSpropOptions(0.01).eps(0.3).momentum(0.5));
  }
}

// Those that a drawn program may add later are not among them.
std::vector<at::Tensor> layer_weights(const Mlp& model) {
  std::vector<at::Tensor> weights;
  for (const auto& layer : model.children()) {
    for (const at::Tensor& weight : layer->parameters()) weights.push_back(weight);
  }
  return weights;
}

void move_toward(const Mlp& follower, const Mlp& leader, double rate) {
  const torch::NoGradGuard no_gradients;
  const auto from = layer_weights(leader);
  for (size_t index = 0; const at::Tensor& weight : layer_weights(follower))
    weight.lerp_(from[index++], rate);
  const auto buffers = leader.buffers();
  for (size_t index = 0; const at::Tensor& buffer : follower.buffers())
    buffer.copy_(buffers[index++]);
}

}  // namespace

Mlp::Mlp(const Program& program, int64_t inputs, int64_t outputs, uint64_t seed)
    : flattens(program.flattens) {
  using Shape = torch::nn::LinearOptions;
  const auto generator = at::detail::createCPUGenerator(seed);
  const auto add = [&](const char* name, const Shape& shape) {
    return register_module(name, make_linear(program, shape, generator));
  };
  // The gradient of a bias before BatchNorm would be nothing but rounding errors.
  body = add("body", Shape(inputs, hidden_width).bias(!program.has_batch_norm));
  if (program.has_batch_norm) {
    norm = register_module("norm", torch::nn::BatchNorm1d(hidden_width));
    for (const auto& tensor : {norm->weight, norm->bias, norm->running_mean, norm->running_var})
      tensor.set_data(tensor.to(weight_dtype(program)));
  }
  if (outputs > 1) rare = add("rare", Shape(hidden_width, hidden_width));
  middle = add("middle", Shape(hidden_width, hidden_width));
  head = add("head", Shape(hidden_width, outputs));
}

at::Tensor Mlp::forward(const at::Tensor& input) {
  at::Tensor hidden = body(flattens ? input.unsqueeze(2).view({input.size(0), -1}) : input);
  computed_in = hidden.scalar_type();
  hidden = (norm ? norm(hidden) : hidden).tanh();
  if (rare) {
    const auto takes_rare = input.narrow(1, 0, 1) > 1.3;
    if (takes_rare.any().item<bool>()) hidden = hidden + rare(hidden) * takes_rare;
  }
  return head(middle(hidden).tanh());
}

void set_trainable(const torch::nn::Module& module, bool is_trainable) {
  for (const at::Tensor& weight : module.parameters()) weight.requires_grad_(is_trainable);
}

Objects::Objects(const Program& drawn, uint64_t variant)
    : program(drawn), left_out_(drawn.left_out) {
  const uint64_t seed = program.seed * 1000;
  net = std::make_shared<Mlp>(program, input_width, output_width, seed + variant);
  if (program.is_gan()) critic = std::make_shared<Mlp>(program, output_width, 1, ~seed - variant);
  if (program.average != Average::None) {
    // Only prepare() gives all ranks the same weights.
    const uint64_t own = program.average == Average::Registered ? 0 : variant;
    average = std::make_shared<Mlp>(program, input_width, output_width, seed + own);
    set_trainable(*average, false);
    average->eval();
  }
  for (const std::string& layer : left_out_) set_trainable(*net->named_children()[layer], false);
  make_optimizers();
}

void Objects::make_optimizers() {
  const bool splits = program.optimizers == Optimizers::OneForTheHead;
  std::vector<at::Tensor> weights;
  for (const auto& layer : net->named_children()) {
    if (left_out_.contains(layer.key()) || (splits && layer.key() == "head")) continue;
    for (const at::Tensor& weight : layer.value()->parameters()) weights.push_back(weight);
  }
  if (gain.defined()) weights.push_back(gain);
  scheduler.reset();
  optimizers.clear();
  optimizers.push_back(make_optimizer(program.rule, weights));
  if (splits) optimizers.push_back(make_optimizer(Rule::Momentum, net->head->parameters()));
  if (critic) optimizers.push_back(make_optimizer(program.rule, critic->parameters()));
  if (program.has_scheduler)
    scheduler = std::make_unique<torch::optim::StepLR>(*optimizers[0], 1, 0.7);
}

void Objects::add_group(size_t optimizer, const std::vector<at::Tensor>& weights) {
  auto options = optimizers[optimizer]->defaults().clone();
  options->set_lr(options->get_lr() / 2);
  optimizers[optimizer]->add_param_group({weights, std::move(options)});
}

void Objects::apply(const Action& action, uint64_t variant) {
  using enum Action::Kind;
  switch (action.kind) {
    case Freeze:
    case Thaw:
      return set_trainable(*net->named_children()[action.layer], action.kind == Thaw);
    case AddGroup:
      left_out_.erase(action.layer);
      set_trainable(*net->named_children()[action.layer], true);
      return add_group(0, net->named_children()[action.layer]->parameters());
    case AddGain:
      gain = at::full({output_width}, 1.25, weight_dtype(program)).requires_grad_();
      // Otherwise nothing would clear its gradient.
      if (program.clearing == Clearing::Module) net->register_parameter("gain", gain);
      return add_group(0, {gain});
    case ReplaceHeadInNewGroup:
    case ReplaceHeadWithNewOptimizers: {
      const uint64_t seed = (++heads_ * 1000) + (action.prepares_again ? variant : 0);
      net->head = net->replace_module("head", make_linear(program, {hidden_width, output_width},
                                                          at::detail::createCPUGenerator(seed)));
      if (action.kind == ReplaceHeadWithNewOptimizers) return make_optimizers();
      return add_group(program.optimizers == Optimizers::OneForTheHead ? 1 : 0,
                       net->head->parameters());
    }
    case ShrinkWeights: {
      const torch::NoGradGuard no_gradients;
      for (const at::Tensor& weight : net->parameters()) weight.mul_(0.999);
      return;
    }
    case AdoptAverage:
      return move_toward(*net, *average, 1);
    default:
      return;
  }
}

// At this rate, each change is less than 16 bits can hold.
void Objects::update_average() const { move_toward(*average, *net, 0.02); }

at::Tensor Objects::inputs(const at::Tensor& samples) const {
  static const at::Tensor all =
      at::randn({sample_count, input_width}, at::detail::createCPUGenerator(1), at::kDouble);
  return all.index_select(0, samples % sample_count).to(weight_dtype(program));
}

at::Tensor Objects::predict(const at::Tensor& samples) const {
  const at::Tensor output = call_net(inputs(samples));
  return gain.defined() ? output * gain : output;
}

at::Tensor Objects::evaluate() const {
  const torch::NoGradGuard no_gradients;
  const at::Tensor samples = at::arange(sample_count - 16, sample_count);
  net->eval();
  const at::Tensor output = predict(samples);
  net->train();
  return average ? at::cat({output, call_average(inputs(samples))}) : output;
}

Terms Objects::loss(const at::Tensor& prediction, const at::Tensor& samples) const {
  if (program.classifies) {
    constexpr int64_t ignored = -100;
    const at::Tensor labels = (inputs(samples).select(1, 1) > 0.5).to(at::kLong);
    return {torch::nn::functional::cross_entropy(
        prediction, labels.masked_fill(samples % unlabelled_every == 0, ignored))};
  }
  at::Tensor targets = targets_for(inputs(samples));
  if (program.average == Average::Target) {
    const torch::NoGradGuard no_gradients;
    targets += call_average(inputs(samples)) / 2;
  }
  const at::Tensor first = at::mse_loss(prediction, targets);
  const at::Tensor second =
      critic ? at::softplus(-call_critic(prediction)).mean() : prediction.square().mean() / 8;
  return program.splits_loss ? Terms{first, second} : Terms{first + second};
}

Terms Objects::critic_loss(const at::Tensor& prediction, const at::Tensor& samples) const {
  // Equal factors would make the two terms' gradients nearly cancel.
  const at::Tensor real = at::softplus(-call_critic(targets_for(inputs(samples)))).mean();
  const at::Tensor fake = at::softplus(call_critic(prediction.detach())).mean() / 4;
  return program.splits_loss ? Terms{real, fake} : Terms{real + fake};
}

std::vector<at::Tensor> Objects::weights_of(const Mlp& model) const {
  auto weights = layer_weights(model);
  if (&model == net.get() && gain.defined()) weights.push_back(gain);
  return weights;
}

}  // namespace accel::tests::drawn
