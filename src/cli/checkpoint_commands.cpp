// accel inspect and accel merge-weights.
#include <algorithm>

#include "base/text.hpp"
#include "checkpoint/storage/exports.hpp"
#include "checkpoint/storage/numbering.hpp"
#include "cli/commands.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view inspect_help = R"(Usage: accel inspect FOLDER [--tensors]

Lists a checkpoint and verifies it. FOLDER may also hold numbered checkpoints, or be the project
above them, or a model's folder or weight file. Exits with 1 if anything is damaged.

  --tensors   Lists each model's tensors too
)";

constexpr std::string_view merge_help =
    R"(Usage: accel merge-weights CHECKPOINT OUTPUT_FOLDER [--unsafe_serialization]

Verifies a checkpoint, sharded or not, and writes each of its models whole, to model.safetensors,
model_1.safetensors and so on. It needs little memory.

  --unsafe_serialization   Writes pytorch_model.bin instead
)";

std::vector<Path> require_paths(const CommandLine& line, size_t count, std::string_view help) {
  if (line.operands.size() != count || std::ranges::count(line.operands, "") > 0) {
    fail("{}", help.substr(0, help.find('\n')));
  }
  return {line.operands.begin(), line.operands.end()};
}

void run_all(const std::vector<Check>& checks) {
  for (const Check& check : checks) check.run();
}

void print_model(std::string_view label, const StoredTensors& tensors, bool each) {
  std::set<const StoredTensor*> distinct;
  int64_t elements = 0;
  for (const auto& [name, tensor] : tensors) {
    if (distinct.insert(tensor.get()).second) elements += tensor->elements;
  }
  fmt::print("  {}: {} tensors, {} elements\n", label, distinct.size(), elements);
  for (const auto& [name, tensor] : each ? tensors : StoredTensors()) {
    fmt::print("    {}  {}\n", printable(name), tensor->describe());
  }
}

// Returns whether it met no damage.
bool report_damage(const std::function<void()>& work) try {
  work();
  return true;
} catch (const Damage& damage) {
  fmt::print("  DAMAGED: {}\n", without_label(damage.what()));
  return false;
}

bool list_files(const StoredCheckpoint& checkpoint, const Manifest& manifest) {
  fmt::print("  format version {}, {} layout, saved by {} rank(s)\n", manifest.version,
             manifest.is_sharded ? "sharded" : "full", manifest.ranks);
  if (manifest.flaw != Flaw::None) fmt::print("  some values are NaN or infinite\n");
  bool is_whole = true;
  for (const ListedFile& file : manifest.files) {
    fmt::print("  {:>15} bytes  {}{}\n", file.bytes, printable(file.name),
               checkpoint.is_elsewhere(file) ? " (on another host)" : "");
    is_whole = report_damage([&] { run_all(checkpoint.checks_of(file)); }) && is_whole;
  }
  return is_whole;
}

void print_contents(const StoredCheckpoint& checkpoint, bool each_tensor) {
  for (size_t index = 0; index < checkpoint.models(); ++index) {
    print_model(fmt::format("model {}", index), checkpoint.model(index), each_tensor);
  }
  if (!checkpoint.manifest()) return;
  checkpoint.read(state_file, [](const Datum& state) {
    fmt::print("  accumulation windows closed: {}\n", state.at("windows").integer());
  });
  for (size_t index = 0; checkpoint.lists(indexed_file(SAMPLER_NAME, index)); ++index) {
    checkpoint.read(indexed_file(SAMPLER_NAME, index), [&](const Datum& loader) {
      double samples = 0;
      for (const Datum& place : loader.at("places").items()) samples += place.number();
      fmt::print("  loader {}: epoch {}, {}\n", index, loader.at("epoch").integer(),
                 loader.at("at_end").integer() != 0 ? "at its end"
                                                    : fmt::format("after {:.0f} samples", samples));
    });
  }
}

bool inspect(const Path& path, bool each_tensor) {
  fmt::print("{}\n", shown(path));
  const FolderView folder(path);
  bool is_whole = true;
  const auto work = [&] {
    if (!folder.has(generator_file(0)) && !folder.has(state_file) &&
        !folder.has(std::string(manifest_name))) {
      const StoredModel model(path);
      run_all(model.checks);
      print_model("weights", model.tensors, each_tensor);
      return fmt::print("  readable; without a manifest, damage to values can go unnoticed\n");
    }
    const StoredCheckpoint checkpoint(folder);
    if (const auto& manifest = checkpoint.manifest()) {
      is_whole = list_files(checkpoint, *manifest);
    } else {
      run_all(checkpoint.checks());
    }
    if (!is_whole) return;
    print_contents(checkpoint, each_tensor);
    fmt::print("  {}\n", checkpoint.manifest()
                             ? "verified"
                             : "readable; Accelerate keeps no checksums for safetensors files");
  };
  return report_damage(work) && is_whole;
}

ListedFile write_recipe(const Stage& stage, const FileRecipe& recipe) {
  OutputFile file(stage.path() / recipe.name);
  stage.keep_permissions(recipe.name);
  ListedFile listed{.name = recipe.name};
  recipe.write([&](std::string_view bytes) {
    listed.append(bytes);
    file.write(bytes);
  });
  file.finish();
  return listed;
}

FileRecipe merged_model(const StoredCheckpoint& checkpoint, size_t index,
                        Serialization serialization) {
  NamedBytes tensors;
  std::set<std::shared_ptr<const StoredTensor>> distinct;
  for (const auto& [name, tensor] : checkpoint.model(index)) {
    checkpoint.require_elements(*tensor, {.end = tensor->elements}, row_major(tensor->shape));
    tensors.emplace_back(name, tensor);
    distinct.insert(tensor);
  }
  reading(checkpoint.folder().path(), [&] {
    if (!checkpoint.manifest())
      require_proportionate(Datum::list({distinct.begin(), distinct.end()}));
  });
  // Tied weights keep their entry under the name that had it.
  std::ranges::stable_partition(tensors, [](const auto& entry) {
    return dynamic_cast<const StoredTensor&>(*entry.second).entry_name == entry.first;
  });
  return weights_file(model_file(index, serialization), tensors, serialization);
}

}  // namespace

int inspect_command(Words words) {
  const auto arguments = read_command_line(words, inspect_help, {"--tensors"});
  if (!arguments) return 0;
  const Path path = require_paths(*arguments, 1, inspect_help)[0];
  if (!exists(path)) fail("{} does not exist", shown(path));
  std::vector<Path> folders;
  for (const Path& parent : {path, checkpoints_in(path)}) {
    for (const int64_t number : is_directory(parent) ? numbers_in(parent) : std::set<int64_t>()) {
      const Path folder = numbered_folder(parent, number);
      if (holds_checkpoint(FolderView(folder))) folders.push_back(folder);
    }
  }
  if (folders.empty() || holds_checkpoint(FolderView(path))) folders.push_back(path);
  bool is_whole = true;
  for (const Path& folder : folders)
    is_whole = inspect(folder, !arguments->flags.empty()) && is_whole;
  return is_whole ? 0 : 1;
}

int merge_weights_command(Words words) {
  const auto arguments = read_command_line(words, merge_help, {"--unsafe_serialization"});
  if (!arguments) return 0;
  const auto paths = require_paths(*arguments, 2, merge_help);
  const StoredCheckpoint checkpoint{FolderView(paths[0])};
  run_all(checkpoint.checks());
  if (checkpoint.models() == 0) fail("the checkpoint in {} has no model", shown(paths[0]));
  const Serialization serialization = serialization_of(arguments->flags.empty());
  const Path target = normal_folder(paths[1]);
  const Stage stage(target, make_stage_id(), is_present(target));
  std::vector<ListedFile> files;
  try {
    stage.create();
    for (size_t index = 0; index < checkpoint.models(); ++index) {
      files.push_back(write_recipe(stage, merged_model(checkpoint, index, serialization)));
    }
    stage.seal(replaced_by_export(stage, files, serialization));
    stage.commit();
  } catch (...) {
    stage.discard();
    throw;
  }
  for (const ListedFile& file : files) fmt::print("{}\n", shown(paths[1] / file.name));
  return 0;
}

}  // namespace accel::detail
