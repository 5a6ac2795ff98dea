#include "checkpoint/model_files.hpp"

#include "base/text.hpp"
#include "checkpoint/save_plan.hpp"
#include "checkpoint/state/sparse_entries.hpp"
#include "checkpoint/state/weights.hpp"
#include "checkpoint/storage/exports.hpp"
#include "checkpoint/verdict.hpp"
#include "checkpoint/verification.hpp"
#include "torch_internals/autocast.hpp"
#include "tuning/adapter.hpp"
#include "tuning/number_formats.hpp"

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

// Collective. The model as others can use it: with its adapter merged, and perhaps in integers.
ModelTensors as_exported(const WeightStore& store, ModelTensors model, const Settings* qat) {
  const auto whole = [&](const at::Tensor& tensor) {
    return store.gather(store.layout_of(tensor), store.local_values(tensor)).cpu();
  };
  const auto entry_of = [&](const std::string& path) {
    return std::ranges::find(model.parameters, path.empty() ? "weight" : path + ".weight",
                             &NamedTensors::value_type::first);
  };
  const auto rounded =
      qat != nullptr ? find_rounded_layers(model, *qat) : std::vector<LinearLayer>();
  for (const auto& [path, layer] : find_lora_layers(model)) {
    if (!layer->adapter()->is_enabled) fail("save_model() cannot run inside disable_adapter()");
    std::array values{layer->weight(), layer->factors()[0], layer->factors()[1]};
    std::erase_if(model.parameters, [&](const auto& entry) {
      return entry.second.is_same(values[1]) || entry.second.is_same(values[2]);
    });
    for (at::Tensor& tensor : values) tensor = whole(tensor);
    entry_of(path)->second = layer->merged(values[0], values[1], values[2]);
  }
  for (const LinearLayer& layer : rounded) {
    auto& [name, weight] = *entry_of(layer.path);
    const at::Tensor values = whole(weight);
    const Rounding rounding = qat_rounding(values, layer.is_transposed, qat->qat);
    weight =
        rounding.clamped(rounding.integers(values)).to(rounding.bits > 8 ? at::kShort : at::kChar);
    model.parameters.emplace_back(name + "_scale", rounding.scale);
  }
  return model;
}

}  // namespace

void export_files(const Parallelism& parallel, const Export& what) {
  const Job& job = parallel.weights.job();
  parallel.models.spread_buffers();
  Snapshot snapshot(job.groups);
  std::vector<FileRecipe> recipes;
  on_all_ranks(*job.world, what.call, [&] {
    if (what.folder.empty()) fail("{} needs a folder", what.call);
    recipes = what.plan(snapshot);
    snapshot.reserve_for_gathering();
  });
  job.groups.batch->require_same(
      fmt::format("{}, of the sharded tensors{}", what.call, snapshot.signature()));
  Commit commit{
      .call = std::string(what.call),
      .destination = open_destination(job, what.call, normal_folder(what.folder),
                                      what.on_each_node ? Disks::EachNode : Disks::FirstOnly),
      .complete = what.complete};
  for (FileRecipe& recipe : recipes)
    add_gathered(commit.files, std::move(recipe), commit.destination, job.state.mesh);
  run_commit(*job.world, commit);
}

void save_model_files(const Parallelism& parallel, const ModelTensors& model, const Path& folder,
                      const SaveModelOptions& options, const Settings& settings) {
  constexpr std::string_view call = "save_model()";
  const WeightStore& store = parallel.weights;
  store.job().world->require_same(
      fmt::format("{}, {} weights, max_shard_size={} safe_serialization={} quantized={}", call,
                  model.parameters.size(), options.max_shard_size, options.safe_serialization,
                  options.quantized),
      "Pass the same model and options on all ranks.");
  if (options.max_shard_size < 1)
    fail("{} needs a max_shard_size of 1 or more, not {}", call, options.max_shard_size);
  if (options.quantized && !settings.qat.enabled)
    fail("{} writes integers only under the option qat, which says how to round", call);
  const Serialization serialization = serialization_of(options.safe_serialization);
  const ModelTensors exported = as_exported(store, model, options.quantized ? &settings : nullptr);
  const auto plan = [&](Snapshot& snapshot) {
    return weight_files(hold_tensors(renamed(state_tensors(exported, &store), options), snapshot),
                        serialization, options.max_shard_size);
  };
  export_files(parallel,
               {.call = call,
                .folder = folder,
                .on_each_node = settings.checkpoints.save_on_each_node,
                .plan = plan,
                .complete = [&](const Stage& stage, const std::vector<ListedFile>& files) {
                  return replaced_by_export(stage, files, serialization);
                }});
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
