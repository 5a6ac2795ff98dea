// accel config: writes files with only Accelerate's keys, so that both tools can share one.
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/build.hpp"
#include "base/machine.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/gpu_list.hpp"
#include "cli/hostfile.hpp"
#include "config/reading/files.hpp"
#include "config/reading/render.hpp"
#include "config/reading/resolve.hpp"
#include "config/reading/text_file.hpp"
#include "config/values.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view config_help = R"(Usage:
  accel config [--config_file FILE]           Asks a few questions, and writes the file
  accel config default [--config_file FILE]   Writes a file for one process, unless there is one
  accel config show [FLAGS]                   Prints the settings that accel launch would use
  accel config keys                           Prints every key and flag, and what it does

Without --config_file, the file is Accelerate's default_config.yaml under $HF_HOME/accelerate or
~/.cache/huggingface/accelerate. A name that ends in .json gets JSON.
)";

struct Answers {
  std::string hostfile{};
  int64_t machines = 1;
  int64_t ranks = 1;
  bool affinity = false;
  /// Unset if the question was not asked.
  std::optional<bool> on_gpus{};
};

void write_config(const std::filesystem::path& path, const Answers& answers) {
  const char* several = answers.on_gpus == true ? "MULTI_GPU" : "MULTI_CPU";
  nlohmann::json keys{{"compute_environment", "LOCAL_MACHINE"},
                      {"distributed_type", answers.ranks > 1 ? several : "NO"},
                      {"enable_cpu_affinity", answers.affinity},
                      {"mixed_precision", "no"},
                      {"num_machines", answers.machines},
                      {"num_processes", answers.ranks},
                      {"use_cpu", !answers.on_gpus.value_or(answers.ranks == 1)}};
  if (!answers.hostfile.empty()) keys["mpirun_config"]["mpirun_hostfile"] = answers.hostfile;
  std::string yaml;  // A JSON value is valid YAML too.
  for (const auto& entry : keys.items())
    yaml += fmt::format("{}: {}\n", entry.key(), entry.value().dump());
  write_text_file(path,
                  lower_case(path.extension().string()) == ".json" ? keys.dump(2) + '\n' : yaml);
  fmt::print("Wrote {}\n", path.string());
}

// Asks again for as long as `accept` throws.
template <typename Accept>
auto ask(std::string_view question, const std::string& fallback, Accept accept) {
  for (;;) {
    fmt::print("{} [{}] ", question, fallback);
    std::fflush(stdout);
    std::string line;
    if (!std::getline(std::cin, line)) fail("the input ended, so nothing was written");
    try {
      return accept(trim(line).empty() ? fallback : std::string(trim(line)));
    } catch (const Error& error) {
      fmt::print("{}\n", error.what());
    }
  }
}

bool ask_whether(std::string_view question, const char* fallback = "no") {
  return ask(question, fallback, [](const std::string& text) {
    const auto answer = parse_boolean(text);
    if (!answer) fail("answer yes or no");
    return *answer;
  });
}

int64_t ask_count(std::string_view question, int64_t fallback, int64_t least) {
  return ask(question, std::to_string(fallback), [&](const std::string& text) {
    const int64_t count = parse_integer(text).value_or(0);
    if (count < least || !std::in_range<int>(count)) fail("give a whole number from {}", least);
    return count;
  });
}

Answers interview() {
  Answers answers;
  answers.machines = ask_count("How many machines?", 1, 1);
  if (answers.machines > 1) {
    answers.hostfile = ask("Which hostfile lists them?", "slurm", [&](const std::string& text) {
      if (lower_case(text) == "slurm") return std::string();
      if (const auto hosts = std::ssize(read_hostfile(text)); hosts < answers.machines) {
        fail("it lists only {} host(s)", hosts);
      }
      return std::filesystem::absolute(text).string();
    });
  }
  const int64_t gpus = built_with_cuda() ? std::ssize(list_gpus(read_environment())) : 0;
  if (gpus > 0) answers.on_gpus = ask_whether("Train on GPUs?", "yes");
  const int64_t each = answers.on_gpus == true ? gpus : usable_cores();
  answers.ranks =
      ask_count("How many ranks over all machines?", answers.machines * each, answers.machines);
  answers.affinity = answers.ranks > 1 && ask_whether("Bind each rank to its share of the cores?");
  return answers;
}

void show(const Arguments& arguments) {
  const Resolved resolved = resolve(arguments, read_environment());
  fmt::print("{}", render_settings(resolved.config));
  if (resolved.config.is_true("quiet")) return;
  std::fflush(stdout);
  for (const auto& line : resolved.notices) fmt::print(stderr, "accel: notice: {}\n", line);
  for (const auto& line : resolved.refusals) fmt::print(stderr, "accel: at launch: {}\n", line);
}

void write(const Arguments& arguments, bool ask_questions) {
  arguments.config.check();
  for (const Key& key : all_keys()) {
    const Value* value = arguments.config.find(key);
    if (value == nullptr || is_default(key, value->text)) continue;
    fail("{} does not apply to this command. See accel config --help.", value->origin.place);
  }
  std::filesystem::path path = arguments.config_file;
  if (path.empty()) path = default_config_path(read_environment());
  if (path.empty()) fail("HOME is not set, so name the file with --config_file");
  if (exists(path) &&
      !(ask_questions && ask_whether(fmt::format("{} exists. Replace it?", path.string())))) {
    fmt::print("Kept {}, which exists. `accel config` can replace it.\n", path.string());
    return;
  }
  write_config(path, ask_questions ? interview() : Answers());
}

}  // namespace

int config_command(Words words) {
  const std::string action = words.empty() || words[0].starts_with('-') ? "" : words[0];
  const Arguments arguments = parse_arguments(words.subspan(action.empty() ? 0 : 1));
  if (!arguments.program.empty()) {
    fail("{} is not a flag. To name a file, use --config_file.", printable(arguments.program[0]));
  }
  if (arguments.help) {
    fmt::print("{}", config_help);
  } else if (action == "show") {
    show(arguments);
  } else if (action == "keys") {
    fmt::print("{}", render_reference());
  } else if (action.empty() || action == "default") {
    if (arguments.dry_run || !arguments.strategy_file.empty() ||
        !arguments.config.notices().empty()) {
      fail("this command takes only --config_file. See accel config --help.");
    }
    write(arguments, action.empty());
  } else {
    fail("accel config has no action {}. It has default, show and keys.", printable(action));
  }
  return 0;
}

}  // namespace accel::detail
