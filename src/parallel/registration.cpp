// The part of `DataParallel` that sets it up and takes in models and optimizers.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/report.hpp"
#include "comm/comparison.hpp"
#include "comm/operations.hpp"
#include "parallel/data/data_parallel.hpp"
#include "parallel/data/sparse_buffers.hpp"
#include "torch_internals/tensors.hpp"
#include "weights/device_move.hpp"

namespace accel::detail {
namespace {

constexpr int64_t mebibyte = 1 << 20;

// On one host's CPUs, backward and the traffic would only take turns on the same cores. A copy
// through host memory holds up the thread that launches a GPU's work.
bool gains_by_overlap(const Communicator& ranks, c10::Device device) {
  return device.is_cpu() ? ranks.spans_hosts() : ranks.queues_work();
}

GradientReducer::Settings reducer_settings(Communicator& ranks, const Settings& settings,
                                           c10::Device device) {
  constexpr double largest_cap = 1e9;  // Keeps "no limit" within an integer.
  bool overlap =
      settings.overlap_communication.value_or(gains_by_overlap(ranks, device)) && ranks.size() > 1;
  if (overlap && device.is_cpu() &&
      ranks.all_reduce_number(ranks.allows_threads() ? 1 : 0, ReduceOp::Min) == 0) {
    if (settings.overlap_communication) {
      fail(
          "overlap_communication needs MPI_THREAD_MULTIPLE. Ask for it in MPI_Init_thread(), or "
          "leave the option unset.");
    }
    overlap = false;
  }
  return {.bucket_bytes =
              static_cast<int64_t>(std::min(settings.bucket_cap_mb, largest_cap) * mebibyte),
          .overlap = overlap,
          .device = device};
}

Sharding::Settings sharding_settings(const Job& job, const Settings& settings,
                                     GradientReducer::Settings traffic) {
  const int stage = zero_stage(settings.sharding.strategy);
  const Communicator& ranks = *job.shard_ranks;
  const bool is_remote = ranks.spans_hosts() || !traffic.device.is_cpu();
  const bool overlap =
      traffic.overlap && ranks.size() > 1 &&
      settings.overlap_communication.value_or(gains_by_overlap(ranks, traffic.device));
  // Autocast would keep its copies of gathered weights in the graph, which undoes the sharding.
  const bool lowers = stage == 3 || settings.amp_level == AmpLevel::O2;
  return {
      .stage = stage,
      .shard_device = job.shard_device,
      .low_precision = lowers ? dtype_of(settings.mixed_precision) : std::nullopt,
      .amp_level = settings.amp_level,
      .overlap = overlap,
      // On one host's CPUs there is little latency to hide, and a gradient is best sent from the
      // cache.
      .bucket_bytes = is_remote ? traffic.bucket_bytes : std::min(traffic.bucket_bytes, mebibyte),
      .prefetch = {.forward_prefetch = settings.sharding.forward_prefetch.value_or(overlap),
                   .backward_prefetch = settings.sharding.backward_prefetch.value_or(
                       overlap ? BackwardPrefetch::BACKWARD_PRE : BackwardPrefetch::NO_PREFETCH)}};
}

// By the identity of each weight.
std::unordered_map<void*, std::shared_ptr<Replica>> find_owners(const Replicas& replicas) {
  std::unordered_map<void*, std::shared_ptr<Replica>> owners;
  for (const auto& owner : replicas) {
    for (const Parameter* known : owner->all_parameters())
      owners[identity(known->original)] = owner;
    if (!owner->division) continue;
    for (const auto& [weight, placement] : owner->division->placements) owners[weight] = owner;
  }
  return owners;
}

std::unordered_set<void*> identities_of(const NamedTensors& tensors) {
  std::unordered_set<void*> found;
  for (const auto& [name, tensor] : tensors) found.insert(identity(tensor));
  return found;
}

std::unordered_set<void*> sparse_tables_of(const ModelTensors* model) {
  std::unordered_set<void*> tables;
  if (model == nullptr) return tables;
  for (const at::Tensor& table : model->sparse_tables) tables.insert(identity(table));
  return tables;
}

// Checks tensors as they come, and describes them for the ranks to compare.
struct Intake {
  void note_units(const ShardPlan& plan) {
    for (size_t unit = 0; unit < plan.units.size(); ++unit) {
      for (const at::Tensor& weight : plan.units[unit].weights) unit_of[identity(weight)] = unit;
    }
  }

  [[noreturn]] void refuse(const std::string& name, const at::Tensor& tensor) const {
    fail("{} needs dense weights, and dense or sparse buffers, on {}, but {} is a {} tensor on {}",
         call, device.str(), name, c10::str(tensor.layout()), tensor.device().str());
  }

  void take(const std::string& name, const at::Tensor& tensor) {
    if ((tensor.device() != device && !tensor.is_cpu()) || tensor.is_mkldnn()) refuse(name, tensor);
    signature += fmt::format(", {} {}", name, describe(tensor));
    if (tensor.layout() != at::kStrided) {
      signature += c10::str(" ", tensor.layout(), " in ", tensor.sparse_dim(), " dims");
    } else if (!tensor.is_contiguous()) {  // Gradients travel in memory order.
      signature += c10::str(" strides ", tensor.strides());
    }
    if (const auto unit = unit_of.find(identity(tensor)); unit != unit_of.end()) {
      signature += fmt::format(" in unit {}", unit->second);
    } else {
      replicated.push_back(tensor);
    }
  }

  void take_weight(const std::string& name, const at::Tensor& weight) {
    if (!weight.is_leaf()) {
      fail(
          "{} found that {} was computed from another tensor, so it never gets a gradient. Use "
          "Module::to() rather than Tensor::to() on a parameter.",
          call, name);
    }
    if (weight.layout() != at::kStrided) refuse(name, weight);
    take(name, weight);
  }

  std::string_view call;
  c10::Device device;
  std::string signature{call};
  std::unordered_map<void*, size_t> unit_of{};
  std::vector<at::Tensor> replicated{};
};

void require_equal_values(Communicator& ranks, const Replica& replica) {
  std::vector<at::Tensor> weights;
  weights.reserve(replica.parameters.size());
  for (const auto& parameter : replica.parameters) weights.push_back(parameter->original);
  const auto unequal = find_unequal(ranks, weights);
  if (unequal.empty()) return;
  fail(
      "{} was added after prepare() and has been used with different values on different ranks. "
      "Call prepare() again after the change, which gives all ranks rank 0's values.",
      replica.parameters[unequal.front()]->name);
}

}  // namespace

DataParallel::DataParallel(const Job& job, const Settings& settings)
    : job_(job),
      ranks_(job.data_ranks),
      shares_buffers_(settings.broadcast_buffers),
      device_(job.state.device),
      inspects_gradients_(settings.debug && !settings.scaler.enabled) {
  const auto traffic = reducer_settings(*ranks_, settings, device_);
  auto of_replicas = traffic;
  // Ranks would not launch buckets and gathers in one order, without which NCCL can deadlock.
  const bool divides = settings.model_parallel.divides();
  if ((job.shard_ranks || divides) && !device_.is_cpu()) of_replicas.overlap = false;
  if (divides) model_parallel_ = std::make_unique<ModelParallel>(job, settings);
  reducer_ = std::make_unique<GradientReducer>(ranks_, of_replicas);
  if (settings.amp_level == AmpLevel::O2) low_precision_ = dtype_of(settings.mixed_precision);
  keeps_masters_ = low_precision_ || (settings.mixed_precision != PrecisionType::NO &&
                                      zero_stage(settings.sharding.strategy) == 3);
  if (settings.sharding.strategy != ShardingStrategy::NO_SHARD) {
    planner_.emplace(settings.sharding.units);
  }
  if (!job.shard_ranks) return;
  sharding_ = std::make_unique<Sharding>(job, device_, sharding_settings(job, settings, traffic));
  if (job.replicate_ranks->size() == 1) return;
  shard_reducer_ = std::make_unique<GradientReducer>(
      job.replicate_ranks,
      GradientReducer::Settings{.bucket_bytes = traffic.bucket_bytes, .device = job.shard_device});
}

DataParallel::~DataParallel() {
  for (const auto& known : replicas_) {
    const auto replica = known.lock();
    for (const Replica* part = replica.get(); part != nullptr; part = part->shards.get()) {
      for (const auto& parameter : part->parameters) {
        parameter->hook.reset();
        parameter->inspector.reset();
        parameter->low_precision.reset();
        parameter->sharded.reset();
      }
    }
  }
}

Replicas DataParallel::release_from_optimizers(const ModelTensors& model) {
  const auto own = identities_of(model.parameters);
  Replicas optimizers;
  for (const auto& replica : replicas()) {
    if (!replica->is_optimizers) continue;
    const size_t released = std::erase_if(replica->parameters, [&](const auto& parameter) {
      if (!own.contains(identity(parameter->original))) return false;
      if (parameter->bucket == nullptr) return true;
      fail(
          "prepare(model) cannot shard a model that has been trained through its optimizer alone. "
          "Prepare the model before the first backward().");
    });
    if (released > 0) optimizers.push_back(replica);
  }
  return optimizers;
}

std::shared_ptr<Replica> DataParallel::add_model(const ModelTensors& model) {
  if (keeps_masters_) give_float32_masters(model);
  const Replicas optimizers =
      sharding_ || model_parallel_ ? release_from_optimizers(model) : Replicas();
  const auto division = model_parallel_ ? model_parallel_->divide(model) : nullptr;
  auto replica = add("prepare(model)", model.parameters, &model, Arrival::BeforeForward);
  replica->division = division;
  for (const auto& optimizer : optimizers) optimizer->owners.push_back(replica);
  if (!low_precision_ && !sharding_ && !model_parallel_ && !device_.is_cpu()) model.after_move();
  if (!low_precision_) return replica;
  const at::ScalarType dtype = *low_precision_;
  const auto lowerable = find_lowerable(model);
  for (Parameter* parameter : parameters()) {
    if (parameter->sharded || parameter->low_precision ||
        !lowerable.contains(identity(parameter->original)))
      continue;
    parameter->low_precision = std::make_unique<LowPrecisionForm>(parameter->original, dtype,
                                                                  LowPrecisionForm::Readers::Most);
  }
  return replica;
}

void DataParallel::follow_models(Arrival arrival) {
  for (const auto& replica : replicas()) {
    if (auto model = replica->model.rescan()) extend(replica, std::move(*model), arrival);
  }
}

void DataParallel::extend(const std::shared_ptr<Replica>& replica, ModelTensors model,
                          Arrival arrival) {
  const auto new_among = [](NamedTensors tensors, const NamedTensors& known) {
    const auto old = identities_of(known);
    std::erase_if(tensors, [&](const auto& entry) { return old.contains(identity(entry.second)); });
    return tensors;
  };
  const NamedTensors weights = new_among(model.parameters, replica->model.parameters);
  NamedTensors buffers = new_among(model.buffers(), replica->model.buffers());
  if (model_parallel_ && !weights.empty()) {
    fail(
        "the weight {} was added to a model after prepare() had divided it by tp_size or pp_size. "
        "Change the model before prepare().",
        weights.front().first);
  }
  if (!model_parallel_ && (!weights.empty() || !buffers.empty())) {
    ModelTensors gained = model;
    gained.buffers = [buffers = std::move(buffers)] { return buffers; };
    auto addition = arrival == Arrival::BeforeForward
                        ? add_model(gained)
                        : add("the use of a changed model", weights, nullptr, arrival);
    addition->is_optimizers = false;
    addition->model = {};
    std::erase_if(addition->owners, [&](const auto& owner) {
      return owner == replica || std::ranges::count(replica->additions, owner) > 0;
    });
    replica->additions.push_back(std::move(addition));
  }
  const auto in_use = identities_of(model.parameters);
  std::erase_if(replica->additions, [&](const auto& addition) {
    return addition->owners.empty() &&
           std::ranges::none_of(addition->all_parameters(), [&](const Parameter* parameter) {
             return in_use.contains(identity(parameter->original));
           });
  });
  replica->model = std::move(model);
}

std::shared_ptr<Replica> DataParallel::add_optimizer(const NamedTensors& weights, Arrival arrival) {
  if (model_parallel_) {
    std::vector<at::Tensor> loose;
    std::string signature = "prepare(optimizer)";
    for (const auto& [name, weight] : weights) {
      signature +=
          ", " + (placement_of(weight) ? "a model's" : describe(loose.emplace_back(weight)));
    }
    job_.world->require_same(signature, "Give the optimizer the same weights on all ranks.");
    model_parallel_->adopt(loose, *job_.world);
  }
  return add("prepare(optimizer)", weights, nullptr, arrival);
}

std::shared_ptr<Replica> DataParallel::add(std::string_view call, const NamedTensors& weights,
                                           const ModelTensors* model, Arrival arrival) {
  auto replica = std::make_shared<Replica>();
  replica->is_optimizers = model == nullptr;
  auto owners = find_owners(replicas());
  for (const auto& [name, weight] : weights) {
    const auto placement = placement_of(weight);
    if (placement && !placement->is_here()) owners.try_emplace(identity(weight), replica);
  }
  // These stay whole, since a shard's gradient is dense and would not tell which rows were used.
  const auto tables = sparse_tables_of(model);
  ShardPlan plan;
  if (planner_ && model != nullptr) {
    plan = plan_shards(*planner_, *model, [&](const at::Tensor& weight) {
      return owners.contains(identity(weight)) || tables.contains(identity(weight));
    });
  }
  Intake intake{.call = call, .device = device_};
  if (sharding_) intake.note_units(plan);

  for (const auto& [name, weight] : weights) {
    const auto [entry, is_new] = owners.try_emplace(identity(weight), replica);
    if (is_new) {
      intake.take_weight(name, weight);
      replica->add(
          name, weight, [this](Parameter& parameter) { inspect(parameter); },
          [this](Parameter& parameter) { reducer_->on_gradient(parameter); });
    } else if (entry->second != replica &&
               std::ranges::count(replica->owners, entry->second) == 0) {
      replica->owners.push_back(entry->second);
    }
  }
  if (model != nullptr) replica->model = *model;
  NamedTensors own_buffers = replica->model.buffers();
  if (shares_buffers_) {
    for (const auto& [name, buffer] : std::exchange(own_buffers, {})) intake.take(name, buffer);
  }

  ranks_->require_same(intake.signature, "Build the same model on all ranks.");
  if (arrival == Arrival::AfterForward) require_equal_values(*ranks_, *replica);
  DeviceMove to_device(device_, model);
  for (const at::Tensor& tensor : intake.replicated) to_device(tensor);
  for (const auto& [name, buffer] : own_buffers) to_device(buffer);
  copy_any_layout_from_rank(*ranks_, 0, intake.replicated);
  if (model != nullptr && !intake.unit_of.empty()) sharding_->shard(*replica, *model, plan);
  replicas_.push_back(replica);
  for (Parameter* parameter : parameters()) {
    if (tables.contains(identity(parameter->original))) parameter->may_be_sparse = true;
  }
  return replica;
}

}  // namespace accel::detail
