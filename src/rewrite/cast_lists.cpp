#include "rewrite/cast_lists.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "torch_internals/autocast.hpp"
#include "torch_internals/interception.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view products = "linear addmm mm bmm matmul";
constexpr std::string_view convolutions = "convolution conv1d conv2d conv3d";

// Paddle's names, and those that stand for several of LibTorch's operators.
std::vector<std::string> operators_named(const std::string& name) {
  static const std::map<std::string_view, std::string_view> names{
      {"linear", products},
      {"matmul", products},
      {"matmul_v2", products},
      {"conv2d", convolutions},
      {"elementwise_add", "add"},
      {"elementwise_sub", "sub"},
      {"elementwise_mul", "mul"},
      {"elementwise_div", "div"},
      {"reduce_sum", "sum"},
      {"reduce_mean", "mean"},
      {"lookup_table", "embedding"},
      {"lookup_table_v2", "embedding"},
      {"flash_attn", "scaled_dot_product_attention"},
      {"cross_entropy", "cross_entropy_loss"},
      {"softmax_with_cross_entropy", "cross_entropy_loss"},
      {"c_softmax_with_cross_entropy", "cross_entropy_loss"}};
  return split(names.contains(name) ? names.at(name) : name, ' ');
}

// Those that take and give tensors, and write to none.
std::vector<std::string> overloads_of(const std::string& name) {
  std::vector<std::string> found;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& candidate : dispatcher.getAllOpNames()) {
    const auto handle =
        candidate.name == "aten::" + name ? dispatcher.findSchema(candidate) : std::nullopt;
    if (!handle) continue;
    const c10::FunctionSchema& schema = handle->schema();
    if (!schema.is_mutable() && !schema.hasAnyAliasInfo() && schema.returns().size() == 1 &&
        schema.returns()[0].type()->kind() == c10::TypeKind::TensorType)
      found.push_back(candidate.overload_name.empty() ? name
                                                      : name + '.' + candidate.overload_name);
  }
  return found;
}

c10::IValue cast_floating(const c10::IValue& value, at::ScalarType dtype) {
  if (value.isTensorList()) {
    auto list = value.toTensorList().copy();
    for (size_t index = 0; index < list.size(); ++index)
      list.set(index, cast_floating(list.get(index), dtype).toTensor());
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const at::Tensor& tensor = value.toTensor();
  return tensor.is_floating_point() && tensor.scalar_type() != at::kDouble ? tensor.to(dtype)
                                                                           : tensor;
}

class CastLists final : public Rewrite {
 public:
  CastLists(const CastSettings& settings, const WeightStore& store)
      : store_(store), black_weights_(settings.black_weights) {
    if (!black_weights_.empty()) {
      for (const auto& name : split(fmt::format("{} {} embedding", products, convolutions), ' '))
        add(name, Rule::ByWeight);
    }
    if (!settings.promotes) {
      for (const char* name : {"add", "sub", "mul", "div", "cat", "stack", "where"})
        add(name, Rule::NarrowIfMixed);
    }
    for (const std::string& name : settings.white_list) add(name, Rule::Narrow);
    for (const std::string& name : settings.black_list) add(name, Rule::Widen);
  }

  [[nodiscard]] Phase phase() const override { return Phase::NumberFormat; }
  [[nodiscard]] std::vector<std::string> operators() const override { return overloads_; }
  [[nodiscard]] bool looks_up_weights() const override { return !black_weights_.empty(); }

  void apply(const HookedCall& call, c10::function_ref<void()> next) const override {
    const c10::DeviceType device = store_.job().state.device.type();
    const auto autocast = AutocastState::current(device);
    const auto arguments = call.arguments();
    const Rule rule = rules_.at(call.handle().schema().name());
    const bool widens =
        rule == Rule::Widen ||
        std::ranges::any_of(arguments, [&](const auto& value) { return is_black_weight(value); });
    bool narrows = rule == Rule::Narrow;
    for (const c10::IValue& value : rule == Rule::NarrowIfMixed ? arguments : arguments.first(0))
      for_each_tensor(value, [&](const at::Tensor& one) {
        narrows = narrows || one.scalar_type() == autocast.dtype;
      });
    if (!autocast.enabled || (!widens && !narrows)) return next();
    // The dispatcher has already chosen autocast for this call, so it takes a new one.
    const auto plain = suspend_autocast(device);
    torch::jit::Stack stack;
    for (const c10::IValue& value : arguments)
      stack.push_back(cast_floating(value, widens ? at::kFloat : autocast.dtype));
    call.handle().callBoxed(stack);
    call.answer(stack.at(0));
  }

 private:
  enum class Rule : std::uint8_t { ByWeight, NarrowIfMixed, Narrow, Widen };

  void add(const std::string& listed, Rule rule) {
    for (const std::string& name : operators_named(listed)) {
      const auto overloads = overloads_of(name);
      if (overloads.empty()) {
        fail(
            "amp_white_list or amp_black_list names {}, but LibTorch has no such operator that "
            "makes one new tensor",
            printable(listed));
      }
      const auto [entry, is_new] = rules_.try_emplace("aten::" + name, rule);
      if (entry->second == Rule::Narrow && rule == Rule::Widen)
        fail("both amp_white_list and amp_black_list name the operator {}", name);
      entry->second = rule;
      if (is_new) overloads_.insert(overloads_.end(), overloads.begin(), overloads.end());
    }
  }

  [[nodiscard]] bool is_black_weight(const c10::IValue& value) const {
    if (black_weights_.empty() || !value.isTensor() || !value.toTensor().defined()) return false;
    const at::Tensor& tensor = value.toTensor();
    const Weight* weight = store_.find(tensor.is_view() ? at::Tensor(tensor._base()) : tensor);
    return weight != nullptr && std::ranges::any_of(black_weights_, [&](const std::string& entry) {
             return names_weight(entry, weight->name());
           });
  }

  const WeightStore& store_;
  std::vector<std::string> black_weights_;
  std::map<std::string, Rule> rules_;
  std::vector<std::string> overloads_;
};

}  // namespace

std::shared_ptr<const Rewrite> make_cast_lists(const CastSettings& settings,
                                               const WeightStore& store) {
  return std::make_shared<CastLists>(settings, store);
}

bool names_weight(std::string_view entry, std::string_view weight) {
  return fmt::format(".{}.", weight).find(fmt::format(".{}.", entry)) != std::string::npos;
}

}  // namespace accel::detail
