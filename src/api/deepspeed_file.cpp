#include "api/deepspeed_file.hpp"

#include <accel/schedules.hpp>

#include <c10/util/Type.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numbers>

#include "base/text.hpp"
#include "config/schema.hpp"
#include "data/loader.hpp"
#include "optim/initial_rates.hpp"
#include "optim/optimizer_state.hpp"

namespace accel::detail {
namespace {

// The values that a DeepSpeed file states, by keys such as "optimizer.params.lr".
class DeepSpeedFile {
 public:
  explicit DeepSpeedFile(DeepSpeedClaims values) : values_(std::move(values)) {}

  [[nodiscard]] const DeepSpeedClaims& all() const { return values_; }
  [[nodiscard]] bool states(const std::string& key) const {
    return values_.contains(key) && text(key) != "auto";
  }
  /// The file's value, or else DeepSpeed's default, which may be empty.
  [[nodiscard]] std::string text(const std::string& key) const {
    const auto found = values_.find(key);
    if (found != values_.end()) return found->second;
    return key_named(join_path(deepspeed_json, key)).fallback;
  }
  [[nodiscard]] std::optional<double> number(const std::string& key) const {
    return parse_number(text(key));
  }
  [[noreturn]] void refuse(const std::string& key, std::string_view fact,
                           std::string_view remedy = "set the key to \"auto\"") const {
    fail("the DeepSpeed file's {} is {}, but {}. Change the program, or {}.", key,
         printable(text(key)), fact, remedy);
  }

 private:
  DeepSpeedClaims values_;
};

// A program may have written its value as a float.
bool agrees(std::string_view claim, double actual) {
  const auto claimed = parse_number(claim);
  return claim == "auto" || (claimed && std::abs(*claimed - actual) <= 1e-6 * *claimed);
}
bool agrees(std::string_view claim, bool actual) { return parse_boolean(claim) == actual; }
bool agrees(std::string_view claim, int64_t actual) { return parse_integer(claim) == actual; }
bool agrees(std::string_view claim, const std::tuple<double, double>& actual) {
  const auto parts = split(claim, ',');
  return parts.size() == 2 && agrees(parts[0], std::get<0>(actual)) &&
         agrees(parts[1], std::get<1>(actual));
}

// As in DeepSpeed, a group may have options of its own, so one group that agrees is enough.
template <typename Visit>
bool holds_for_a_group(torch::optim::Optimizer& optimizer, std::string_view name, Visit visit) {
  for (auto& group : optimizer.param_groups()) {
    for (const auto& [own_name, field] : fields_of(group.options())) {
      if (own_name == name && std::visit([&](const auto* value) { return visit(*value); }, field))
        return true;
    }
  }
  return false;
}

void check_optimizer_type(const DeepSpeedFile& file, torch::optim::Optimizer& optimizer) {
  if (!file.states("optimizer.type")) return;
  std::string wanted = lower_case(file.text("optimizer.type"));
  const bool means_adamw = wanted == "adam" && file.text("optimizer.params.adam_w_mode") == "true";
  if (means_adamw) wanted = "adamw";
  std::string name = c10::demangle(typeid(optimizer).name());
  name = name.substr(name.rfind(':') + 1);
  const std::string actual = lower_case(name);
  const auto is_adam = [](std::string_view type) { return type == "adam" || type == "adamw"; };
  // Adam and AdamW differ only in how weights decay.
  const bool decays = holds_for_a_group(optimizer, "weight_decay",
                                        [](const auto& value) { return !agrees("0", value); });
  if (actual == wanted || (is_adam(actual) && is_adam(wanted) && !decays)) return;
  file.refuse("optimizer.type",
              fmt::format("the program's optimizer is {}{}", name,
                          means_adamw ? ", and DeepSpeed's Adam decays weights as AdamW does" : ""),
              "delete the file's optimizer block");
}

void check_optimizer_options(const DeepSpeedFile& file, torch::optim::Optimizer& optimizer) {
  constexpr std::string_view prefix = "optimizer.params.";
  for (const auto& claim : file.all()) {
    if (!claim.first.starts_with(prefix)) continue;
    const std::string name = claim.first.substr(prefix.size());
    if (name == "lr" || name == "adam_w_mode") continue;
    std::string fact = "accel finds no such option in the program's optimizer";
    const bool holds = holds_for_a_group(optimizer, name, [&](const auto& value) {
      fact = fmt::format("the program's is {}", value);
      return agrees(claim.second, value);
    });
    if (!holds) file.refuse(claim.first, fact);
  }
}

std::vector<double> group_rates(torch::optim::Optimizer& optimizer) {
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) {
    if (const auto rate = rate_of(group.options())) rates.push_back(*rate);
  }
  return rates;
}

// `batch` is the batch size on one rank.
void check_batch_size(const DeepSpeedFile& file, const Runtime& runtime, int64_t batch) {
  const auto claimed = file.number("train_micro_batch_size_per_gpu");
  if (claimed && *claimed != static_cast<double>(batch)) {
    file.refuse("train_micro_batch_size_per_gpu",
                fmt::format("the training loader gives each rank {} samples", batch));
  }
  const int64_t steps = runtime.settings.gradient_accumulation_steps;
  const int64_t ranks = runtime.job.groups.batch->size();
  const auto total = file.number("train_batch_size");
  if (!total || *total == static_cast<double>(batch * steps * ranks)) return;
  file.refuse("train_batch_size",
              fmt::format("an update takes {} samples: {} on each of {} rank(s), with "
                          "gradient_accumulation_steps {}",
                          batch * steps * ranks, batch, ranks, steps));
}

// DeepSpeed's WarmupLR, WarmupDecayLR and WarmupCosineLR, as a factor of the highest rate.
struct DeepSpeedCurve {
  std::string type;
  double warmup = 0;
  double total = 0;
  bool is_logarithmic = false;
  double first_factor = 0;
  double last_factor = 0;

  double operator()(int64_t update) const {
    const bool is_cosine = type == "WarmupCosineLR";
    if (update == 0) return is_cosine ? 0 : first_factor;
    // DeepSpeed's count starts after the first update.
    const auto step = static_cast<double>(update - 1);
    const double decay = std::max(1.0, total - warmup);
    double share = 1;
    if (step < warmup) {
      share = is_logarithmic ? std::log(step + 1) / std::log(warmup) : step / warmup;
    } else if (is_cosine) {
      const double progress = std::min(1.0, (step - warmup + 1) / decay);
      return std::lerp(last_factor, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
    } else if (type == "WarmupDecayLR") {
      share = std::max(0.0, (total - step) / decay);
    }
    return std::lerp(first_factor, 1.0, share);
  }
};

// A type of its own tells the file's schedule from those that the program prepares.
class DeepSpeedSchedule final : public LambdaLR {
 public:
  using LambdaLR::LambdaLR;
};

// Null if the file has no schedule, or leaves its lengths to the program.
std::unique_ptr<DeepSpeedSchedule> make_file_schedule(const DeepSpeedFile& file,
                                                      torch::optim::Optimizer& optimizer) {
  const std::string type = file.text("scheduler.type");
  const auto warmup = file.number("scheduler.params.warmup_num_steps");
  const auto total = file.number("scheduler.params.total_num_steps");
  if (type.empty() || !warmup || (!total && type != "WarmupLR")) return nullptr;
  const auto param = [&](const char* name) {
    return file.number(fmt::format("scheduler.params.{}", name)).value_or(0);
  };
  DeepSpeedCurve curve{.type = type,
                       .warmup = std::max(2.0, *warmup),
                       .total = total.value_or(0),
                       .is_logarithmic = file.text("scheduler.params.warmup_type") == "log",
                       .first_factor = param("warmup_min_ratio"),
                       .last_factor = param("cos_min_ratio")};
  if (type != "WarmupCosineLR") {
    auto highest = file.number("scheduler.params.warmup_max_lr");
    if (type == "WarmupDecayLR" && file.text("scheduler.params.warmup_max_lr").empty())
      highest = 0.001;
    for (auto& group : optimizer.param_groups()) {
      if (highest) group.options().set_lr(*highest);
    }
    const auto rates = group_rates(optimizer);
    curve.first_factor = 0;
    if (const double least = param("warmup_min_lr"); least > 0) {
      if (rates.empty() || rates[0] == 0) {
        file.refuse("scheduler.type", "the rate is 0, as after a warm-up of the program's own",
                    "delete the file's scheduler block");
      }
      if (std::ranges::count(rates, rates[0]) < std::ssize(rates))
        file.refuse("scheduler.params.warmup_min_lr", "the groups' rates differ");
      curve.first_factor = least / rates[0];
    }
  }
  return std::make_unique<DeepSpeedSchedule>(optimizer, curve);
}

// With lengths of "auto", the program's schedule replaces the file's.
void check_program_schedule(const DeepSpeedFile& file, const std::vector<LambdaLR*>& schedules) {
  constexpr std::string_view remedy = "give the file's scheduler its lengths, or delete that block";
  const std::string type = file.text("scheduler.type");
  const std::type_info& decay =
      type == "WarmupDecayLR" ? typeid(LinearDecayLR) : typeid(CosineDecayLR);
  const std::type_info& wanted = type == "WarmupLR" ? typeid(WarmupLR) : decay;
  if (std::ranges::none_of(schedules, [&](const auto* one) { return typeid(*one) == wanted; })) {
    file.refuse("scheduler.type",
                fmt::format("its lengths are \"auto\" and the program has prepared no {}",
                            c10::demangle(wanted.name())),
                remedy);
  }
  for (const char* name : {"warmup_num_steps", "total_num_steps", "warmup_type", "warmup_min_lr",
                           "warmup_min_ratio", "cos_min_ratio"}) {
    const std::string key = fmt::format("scheduler.params.{}", name);
    const bool is_length = key.ends_with("_steps");
    if (!file.states(key) || file.text(key) == "linear") continue;
    if (!is_length && file.number(key) == 0) continue;
    file.refuse(key, "the program's own schedule runs while a length is \"auto\"", remedy);
  }
}

class DeepSpeedStepHook {
 public:
  DeepSpeedStepHook(Runtime& runtime, torch::optim::Optimizer& optimizer)
      : file_(runtime.settings.deepspeed), first_rates_(group_rates(optimizer)) {
    check_optimizer_type(file_, optimizer);
    check_optimizer_options(file_, optimizer);
    if (const auto batch = file_.number("train_micro_batch_size_per_gpu"))
      check_batch_size(file_, runtime, static_cast<int64_t>(*batch));
    schedule_ = make_file_schedule(file_, optimizer);
    if (schedule_) managed_ = runtime.manage_scheduler<torch::optim::LRScheduler>(schedule_.get());
  }

  void after_step(Runtime& runtime) {
    if (!runtime.step->window().closes()) return;
    if (!was_checked_) check_training(runtime);
    was_checked_ = true;
    if (managed_) managed_->advance();
  }

 private:
  void check_training(Runtime& runtime) const {
    if (const auto pass = runtime.passes->training_pass())
      check_batch_size(file_, runtime, pass->loader().setup().batch_size_per_rank());

    std::vector<LambdaLR*> schedules;
    std::vector<double> rates = first_rates_;
    for (const auto& managed : runtime.schedulers.all()) {
      const auto* plain = std::get_if<torch::optim::LRScheduler*>(&managed->scheduler());
      auto* lambda = plain == nullptr ? nullptr : dynamic_cast<LambdaLR*>(*plain);
      if (dynamic_cast<DeepSpeedSchedule*>(lambda) != nullptr) continue;
      if (schedule_) {
        file_.refuse("scheduler.type", "the program has prepared a scheduler as well",
                     "delete the file's scheduler block");
      }
      if (lambda == nullptr) continue;
      schedules.push_back(lambda);
      // A warm-up has scaled the optimizer's rates by the time that it is prepared.
      std::ranges::copy(ScheduleAccess::initial_rates(*lambda), std::back_inserter(rates));
    }
    check_rate("optimizer.params.lr", rates);
    if (schedule_ || !file_.states("scheduler.type")) return;
    check_program_schedule(file_, schedules);
    check_rate("scheduler.params.warmup_max_lr", rates);
  }

  void check_rate(const std::string& key, const std::vector<double>& rates) const {
    if (!file_.states(key)) return;
    if (std::ranges::any_of(rates, [&](double rate) { return agrees(file_.text(key), rate); }))
      return;
    file_.refuse(key, rates.empty() ? "the program's optimizer has no rate"
                                    : fmt::format("the program's is {}", std::ranges::max(rates)));
  }

  DeepSpeedFile file_;
  std::vector<double> first_rates_;
  std::unique_ptr<DeepSpeedSchedule> schedule_;
  std::shared_ptr<ManagedScheduler> managed_;
  bool was_checked_ = false;
};

}  // namespace

void follow_deepspeed_file(Runtime& runtime, ManagedOptimizer& optimizer) {
  if (runtime.settings.deepspeed.empty()) return;
  // A step throws once the Accelerator is gone, so the runtime outlives every call.
  optimizer.set_after_step(
      [&runtime, hook = std::make_shared<DeepSpeedStepHook>(runtime, optimizer.optimizer())] {
        hook->after_step(runtime);
      });
}

}  // namespace accel::detail
