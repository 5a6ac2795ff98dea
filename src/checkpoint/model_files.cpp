#include "checkpoint/model_files.hpp"

#include "base/text.hpp"
#include "checkpoint/save_plan.hpp"
#include "checkpoint/state/sparse_entries.hpp"
#include "checkpoint/state/weights.hpp"
#include "checkpoint/storage/exports.hpp"
#include "checkpoint/verdict.hpp"
#include "checkpoint/verification.hpp"
#include "torch_internals/autocast.hpp"

namespace accel::detail {
namespace {

StoredTensors renamed(const StoredTensors& stored, const ModelTensors& model,
                      const LoadModelOptions& options) {
  if (!options.rename) return with_model_names(stored, model);
  StoredTensors result;
  for (const auto& [name, tensor] : stored) {
    const auto own = options.rename(name);
    if (own && result.try_emplace(*own, tensor).first->second != tensor) {
      fail("rename gives the name {} to {} and to another tensor", printable(*own),
           printable(name));
    }
  }
  return result;
}

std::vector<StateTensor> renamed(std::vector<StateTensor> tensors,
                                 const SaveModelOptions& options) {
  if (!options.rename) return tensors;
  std::map<std::string, const StateTensor*> owners;
  for (StateTensor& tensor : tensors) {
    for (const std::string& name : std::exchange(tensor.names, {})) {
      const auto saved = options.rename(name);
      if (!saved) continue;
      const auto [owner, is_new] = owners.try_emplace(*saved, &tensor);
      if (owner->second != &tensor) {
        fail("rename gives the name {} to {} and to another tensor", printable(*saved),
             printable(name));
      }
      if (is_new) tensor.names.push_back(*saved);
    }
  }
  std::erase_if(tensors, [](const StateTensor& tensor) { return tensor.names.empty(); });
  return tensors;
}

}  // namespace

void save_model_files(const Parallelism& parallel, const ModelTensors& model, const Path& folder,
                      const SaveModelOptions& options, bool on_each_node) {
  constexpr std::string_view call = "save_model()";
  const Job& job = parallel.weights.job();
  Communicator& ranks = *job.world;
  ranks.require_same(
      fmt::format("{}, {} weights, max_shard_size={} safe_serialization={}", call,
                  model.parameters.size(), options.max_shard_size, options.safe_serialization),
      "Pass the same model and options on all ranks.");
  if (options.max_shard_size < 1)
    fail("{} needs a max_shard_size of 1 or more, not {}", call, options.max_shard_size);
  const Serialization serialization = serialization_of(options.safe_serialization);
  parallel.models.spread_buffers();
  Snapshot snapshot(job.groups);
  std::vector<FileRecipe> recipes;
  on_all_ranks(ranks, call, [&] {
    if (folder.empty()) fail("{} needs a folder", call);
    recipes = weight_files(
        hold_tensors(renamed(state_tensors(model, &parallel.weights), options), snapshot),
        serialization, options.max_shard_size);
    snapshot.reserve_for_gathering();
  });
  job.groups.batch->require_same(
      fmt::format("{}, of the sharded tensors{}", call, snapshot.signature()));
  Commit commit{.call = std::string(call),
                .destination = open_destination(job, call, normal_folder(folder),
                                                on_each_node ? Disks::EachNode : Disks::FirstOnly),
                .complete = [&](const Stage& stage, const std::vector<ListedFile>& files) {
                  return replaced_by_export(stage, files, serialization);
                }};
  for (FileRecipe& recipe : recipes)
    add_gathered(commit.files, std::move(recipe), commit.destination, job.state.mesh);
  run_commit(ranks, commit);
}

IncompatibleKeys load_model_files(const WeightStore* store, const ModelTensors& model,
                                  const Path& path, const LoadModelOptions& options) {
  constexpr std::string_view call = "load_checkpoint_in_model()";
  const auto alone = make_single_communicator();
  Communicator& ranks = store != nullptr ? *store->job().world : *alone;
  ranks.require_same(
      fmt::format("{}, {} weights, strict={}", call, model.parameters.size(), options.strict),
      "Pass the same model and options on all ranks.");
  std::unique_ptr<StoredModel> stored;
  on_all_ranks(ranks, call, [&] { stored = std::make_unique<StoredModel>(path, options.entry); });
  run_checks(ranks, call, Readers(ranks, call, path), [&] { return stored->checks; });

  Differences differences;
  std::unique_ptr<WeightLoad> load;
  on_all_ranks(ranks, call, [&] {
    load = std::make_unique<WeightLoad>(state_tensors(model, store),
                                        renamed(join_sparse(stored->tensors), model, options),
                                        differences);
    const Differences faults{.keys = options.strict ? differences.keys : IncompatibleKeys(),
                             .misshapen = differences.misshapen};
    faults.require_none(fmt::format("{} does not match the model", shown(path)),
                        "The option `entry` takes a part of the file, `rename` can change or leave "
                        "out its names, and without `strict` some may be absent.");
    if (stored->checkpoint) load->require_present(*stored->checkpoint);
  });
  ranks.require_same(
      fmt::format("{}, with {} tensors missing", call, differences.keys.missing_keys.size()),
      "Pass the same files on all ranks.");
  if (store != nullptr && store->sharding() != nullptr)
    store->sharding()->group().finish_writing("reading weights");
  on_all_ranks(ranks, call, [&] { load->apply(); });
  if (store != nullptr) load->publish(*store);
  forget_cast_weights();
  return differences.keys;
}

}  // namespace accel::detail
