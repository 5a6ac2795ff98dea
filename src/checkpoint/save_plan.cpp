#include "checkpoint/save_plan.hpp"

#include <accel/detail/codec.hpp>

#include <torch/optim/sgd.h>

#include "checkpoint/state/generators.hpp"
#include "checkpoint/state/loaders.hpp"
#include "checkpoint/state/optimizers.hpp"
#include "checkpoint/state/progress.hpp"
#include "checkpoint/state/values.hpp"
#include "checkpoint/verdict.hpp"
#include "formats/torch_file.hpp"
#include "optim/optimizer_state.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view save_call = "save_state()";

FileRecipe torch_file(std::string name, Datum datum) {
  return {std::move(name),
          [datum = std::move(datum)](const Sink& sink) { write_torch_file(datum, sink); }};
}

uint32_t checksum_of(const Datum& datum) {
  uint32_t sum = 0;
  write_torch_file(datum, [&](std::string_view bytes) { sum = checksum(bytes, sum); });
  return sum;
}

class SavePlanner {
 public:
  SavePlanner(const TrainingState& state, const Destination& destination, const SaveLayout& layout,
              Snapshot& snapshot)
      : state_(state), destination_(destination), layout_(layout), snapshot_(snapshot) {}

  std::vector<PlannedFile> run() {
    Communicator& ranks = *state_.job->world;
    state_.parallel->models.spread_buffers();
    for (const auto& managed : state_.optimizers)
      foreign_.push_back(outline_foreign_states(managed->optimizer(), state_.parallel->weights));
    std::vector<std::string> positions;
    on_all_ranks(ranks, save_call, [&] {
      snapshot_.set_trained(true);
      for (size_t index = 0; index < state_.models.size(); ++index) add_model(index);
      for (size_t index = 0; index < state_.optimizers.size(); ++index) add_optimizer(index);
      snapshot_.set_trained(false);
      add_small_states();
      for (const auto& loader : state_.loaders)
        positions.push_back(encode_position(loader->position()));
      run_ = state_.run();
    });
    state_.job->groups.batch->require_same(
        fmt::format("{}, of the sharded tensors{}", save_call, snapshot_.signature()));
    add_loaders(ranks.all_gather_bytes(encode(positions)));
    add_generators(ranks.all_gather_bytes(generator_bytes(state_.job->state.device)));
    add_own_states(ranks.all_gather_bytes(encode(checksums_)));
    return std::move(files_);
  }

 private:
  void add_common(std::string name, Datum datum) {
    if (destination_.commits()) files_.push_back({torch_file(std::move(name), std::move(datum))});
  }

  // For state that is usually, but not always, the same on all ranks.
  void add_if_different(std::string key, Datum datum) {
    if (destination_.committers.size() == 1) return;
    checksums_.push_back(checksum_of(datum));
    candidates_.emplace_back(std::move(key), std::move(datum));
  }

  // The ranks that write to this disk and hold the same values divide them.
  TensorPart own_share(const HeldTensor& tensor, bool is_buffer) {
    if (is_buffer || !tensor.layout.is_here()) return snapshot_.share_of(tensor, 1, 0);
    int64_t holders = 0;
    int64_t before = 0;
    for (int rank = 0; rank < std::ssize(destination_.committers); ++rank) {
      if (destination_.committers[rank] != destination_.committer() ||
          !tensor.layout.is_repeated_at(mesh_of(state_.job->state.mesh, rank)))
        continue;
      ++holders;
      if (rank < destination_.rank) ++before;
    }
    return snapshot_.share_of(tensor, holders, before);
  }

  void add_parts(std::string_view stem, size_t index, const NamedBytes& tensors,
                 const std::set<std::string>& buffers) {
    std::vector<TensorPart> parts;
    const TensorBytes* last = nullptr;
    for (const auto& [name, tensor] : tensors) {
      // One rank writes a buffer, whose shape may differ on the others, as a sparse one's parts do.
      if (buffers.contains(name) && !destination_.commits()) continue;
      if (std::exchange(last, tensor.get()) != tensor.get()) {
        parts.push_back(
            own_share(dynamic_cast<const HeldTensor&>(*tensor), buffers.contains(name)));
      }
      parts.back().names.push_back(name);
    }
    files_.push_back(
        {{parts_file(stem, index, destination_.rank),
          [parts = std::move(parts)](const Sink& sink) { write_parts(parts, sink); }}});
  }

  void add_model(size_t index) {
    auto tensors = without(state_tensors(state_.models[index], &state_.parallel->weights),
                           layout_.left_out.at(index));
    const NamedBytes held = hold_tensors(tensors, snapshot_);
    std::erase_if(tensors, [](const StateTensor& tensor) { return !tensor.is_buffer; });
    const NamedBytes held_buffers = hold_tensors(tensors, snapshot_);
    if (layout_.is_sharded) {
      std::set<std::string> buffers;
      for (const auto& [name, buffer] : held_buffers) buffers.insert(name);
      add_parts(FSDP_MODEL_NAME, index, held, buffers);
    } else {
      const std::string name = model_file(index, layout_.serialization);
      add_gathered(files_, weights_file(name, held, layout_.serialization), destination_,
                   state_.job->state.mesh);
    }
    add_if_different(buffers_key(index), dict_of(held_buffers));
  }

  void add_optimizer(size_t index) {
    const ManagedOptimizer& managed = *state_.optimizers[index];
    torch::optim::Optimizer& optimizer = managed.optimizer();
    const OptimizerWeights weights(optimizer, state_.models, state_.parallel->weights);
    loose_.add(dict_of(hold_tensors(weights.loose, snapshot_)));
    const std::string name = indexed_file(OPTIMIZER_NAME, index);
    if (!has_known_state(optimizer)) return add_other_optimizer(name, managed);
    static_cast<void>(managed.on_shards());  // Cuts down state that the program has loaded.
    NamedBytes apart;
    Datum described = describe_optimizer(optimizer, weights, foreign_[index], snapshot_,
                                         layout_.is_sharded ? &apart : nullptr);
    if (!layout_.is_sharded) {
      return add_gathered(files_, torch_file(name, std::move(described)), destination_,
                          state_.job->state.mesh);
    }
    add_common(name, std::move(described));
    add_parts(OPTIMIZER_NAME, index, apart, {});
  }

  void add_other_optimizer(const std::string& name, const ManagedOptimizer& managed) {
    torch::optim::Optimizer& optimizer = managed.optimizer();
    const OnShards scope = managed.on_shards();
    torch::serialize::OutputArchive archive;
    optimizer.save(archive);
    Datum entries = to_datum(archive, snapshot_);
    require_own_state_saved(optimizer, entries, state_.step->closed_windows() > 0);
    Datum rates = Datum::list();
    for (const auto& group : optimizer.param_groups()) {
      const auto rate = rate_of(group.options());
      rates.add(rate ? Datum(*rate) : Datum());
    }
    Datum described = Datum::dict({{"rates", rates}});
    if (scope.is_partial() && !entries.keys().empty()) {
      described.add("cut", state_.shard_signature());
      own_.add(name, std::move(entries));
    } else {
      described.add("archive", std::move(entries));
    }
    add_common(name, std::move(described));
  }

  // Only some ranks advance a stream or sampler, and its loader restores it on those.
  [[nodiscard]] bool is_saved_by_loader(const Stateful& object) const {
    return object.address != nullptr && !object.divide &&
           std::ranges::any_of(state_.loaders, [&](const auto& loader) {
             const LoaderSetup& setup = loader->setup();
             const auto& stream = setup.source().state;
             return object.address == (stream ? stream->address : setup.options().sampler.get());
           });
  }

  void add_small_states() {
    const bool splits = std::ranges::any_of(
        state_.loaders, [](const auto& loader) { return loader->setup().options().split_batches; });
    const int steps_per_update = splits ? 1 : state_.job->world->size();
    for (size_t index = 0; index < state_.schedulers.size(); ++index) {
      add_common(indexed_file(SCHEDULER_NAME, index),
                 describe_scheduler(*state_.schedulers[index], steps_per_update));
    }
    if (state_.step->settings().scaler.enabled)
      add_common(std::string(SCALER_NAME), describe_scaler(*state_.step));
    for (size_t index = 0; index < state_.objects.size(); ++index) {
      const Datum described = describe_object(state_.objects[index], snapshot_);
      add_common(object_file(index), described);
      if (!is_saved_by_loader(state_.objects[index]))
        add_if_different(object_file(index), described);
    }
    if (Datum buckets = describe_compression(*state_.step, snapshot_); !buckets.is_none()) {
      own_.add(compression_key, std::move(buckets));
      different_.add(compression_key);
    }
  }

  void add_loaders(const std::vector<std::string>& by_rank) {
    if (!destination_.commits()) return;
    std::vector<std::vector<LoaderPosition>> positions(state_.loaders.size());
    for (const std::string& bytes : by_rank) {
      const auto own = decode<std::vector<std::string>>(bytes);
      for (size_t index = 0; index < own.size(); ++index)
        positions[index].push_back(decode_position(own[index]));
    }
    for (size_t index = 0; index < positions.size(); ++index) {
      add_common(indexed_file(SAMPLER_NAME, index),
                 describe_loader(std::move(positions[index]), snapshot_));
    }
  }

  // Each disk gets them all, so that a rank may come back on another host.
  void add_generators(const std::vector<std::string>& by_rank) {
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
      const bool is_remote = destination_.committers[rank] != destination_.committer();
      if (rank != destination_.rank && !(is_remote && destination_.commits())) continue;
      files_.push_back(
          {torch_file(generator_file(rank), describe_generators(by_rank[rank], snapshot_))});
    }
  }

  void add_own_states(const std::vector<std::string>& by_rank) {
    std::vector<std::vector<uint32_t>> sums;
    sums.reserve(by_rank.size());
    for (const std::string& bytes : by_rank) sums.push_back(decode<std::vector<uint32_t>>(bytes));
    for (size_t index = 0; index < candidates_.size(); ++index) {
      const auto differs = [&](const auto& other) { return other[index] != checksums_[index]; };
      const auto& [key, datum] = candidates_[index];
      if (std::ranges::none_of(sums, differs)) continue;
      different_.add(key);
      // Each disk's common file has its own committer's value, so with several it stands for none.
      if (differs(sums[0]) || std::ranges::max(destination_.committers) > 0) own_.add(key, datum);
    }
    if (!own_.keys().empty()) files_.push_back({torch_file(rank_file(destination_.rank), own_)});
    Datum extras = Datum::dict({{"windows", state_.step->closed_windows()},
                                {"next_number", layout_.next_number},
                                {"loose_weights", loose_},
                                {"differs_by_rank", different_}});
    if (layout_.leaves_weights_out()) {
      Datum by_model = Datum::list();
      for (const FrozenChecksums& weights : layout_.left_out) {
        Datum checksums = Datum::dict();
        for (const auto& [name, sum] : weights) checksums.add(name, sum);
        by_model.add(std::move(checksums));
      }
      extras.add("frozen_weights", std::move(by_model));
    }
    if (!run_.name.empty()) extras.add("run_name", run_.name);
    if (run_.last_step) extras.add("last_logged_step", *run_.last_step);
    // The weights of a replaced module may be sharded.
    add_gathered(files_, torch_file(state_file, std::move(extras)), destination_,
                 state_.job->state.mesh);
  }

  const TrainingState& state_;
  const Destination& destination_;
  const SaveLayout& layout_;
  Snapshot& snapshot_;
  std::vector<PlannedFile> files_;
  std::vector<std::pair<std::string, Datum>> candidates_;
  std::vector<uint32_t> checksums_;
  Datum own_ = Datum::dict();
  Datum different_ = Datum::list();
  Datum loose_ = Datum::list();
  RunPosition run_;
  std::vector<ForeignStates> foreign_;
};

}  // namespace

std::vector<PlannedFile> plan_save(const TrainingState& state, const Destination& destination,
                                   const SaveLayout& layout, Snapshot& snapshot) {
  return SavePlanner(state, destination, layout, snapshot).run();
}

int64_t estimate_own_bytes(const TrainingState& state, bool is_sharded) {
  WeightStore& store = state.parallel->weights;
  const auto bytes_of = [](const WeightList& weights) {
    int64_t bytes = 0;
    for (const Weight* weight : weights) bytes += static_cast<int64_t>(weight->local().nbytes());
    return bytes;
  };
  int64_t bytes = bytes_of(store.all());
  for (const auto& managed : state.optimizers) {
    for (auto& group : managed->optimizer().param_groups()) {
      const auto* sgd = dynamic_cast<const torch::optim::SGDOptions*>(&group.options());
      const int64_t tensors =
          sgd != nullptr && sgd->momentum() != 0 ? 1 : std::ssize(needed_fields(group.options()));
      bytes += tensors * bytes_of(store.find_all(group.params()));
    }
  }
  const Mesh& mesh = state.job->state.mesh;
  if (is_sharded) return bytes / mesh.size(Axis::Replicate) / mesh.size(Axis::Context);
  return mesh.coordinate(Axis::Replicate) == 0 ? bytes : 0;
}

void add_gathered(std::vector<PlannedFile>& files, FileRecipe recipe,
                  const Destination& destination, const Mesh& mesh) {
  const auto is_neighbour = [&](int64_t committer) {
    return mesh_of(mesh, static_cast<int>(committer)).coordinate(Axis::Replicate) ==
           mesh.coordinate(Axis::Replicate);
  };
  if (std::ranges::any_of(destination.committers, is_neighbour)) {
    files.push_back(
        {.recipe = std::move(recipe), .is_own = destination.commits(), .is_gathered = true});
  }
}

}  // namespace accel::detail
