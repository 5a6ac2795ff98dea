#include "config/reading/torchrun.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"

namespace accel::detail {
namespace {

void read_pet_variables(Config& config, const Environment& environment) {
  // A config file that all machines share says 0, which is only the default.
  const Key& machine = key_named("machine_rank");
  if (const Value* value = config.find(machine); value != nullptr && value->text == "0" &&
                                                 value->origin.level == Level::File &&
                                                 environment.contains("PET_NODE_RANK")) {
    config.unset(machine);
  }
  for (const char* id :
       {"num_machines", "nproc_per_node", "machine_rank", "main_process_ip", "main_process_port",
        "rdzv_endpoint", "rdzv_backend", "rdzv_id", "max_restarts", "shutdown_timeout", "log_dir",
        "tee", "redirects", "role"}) {
    const Key& key = key_named(id);
    const std::string_view flag = key.row->aliases.empty() ? key.name : key.row->aliases;
    config.read_variable(key, environment, "PET_" + upper_case(flag));
  }
}

// As in torchrun, the endpoint beats an address from the same level.
void split_endpoint(Config& config) {
  const Value* endpoint = config.find("rdzv_endpoint");
  if (endpoint == nullptr) return;
  const auto put = [&](std::string_view id, std::string_view text, Level level) {
    const Key& key = key_named(id);
    const Value* earlier = config.find(key);
    if (earlier != nullptr && earlier->origin.level > level) return;
    config.unset(key);
    config.set(key, text, {.level = level, .place = endpoint->origin.place, .is_translated = true});
  };
  std::string_view host = endpoint->text;
  const size_t colon = host.rfind(':');
  const bool is_bracketed = host.starts_with('[');
  if (colon != std::string_view::npos &&
      (is_bracketed ? host[colon - 1] == ']' : host.find(':') == colon)) {
    put("main_process_port", host.substr(colon + 1), endpoint->origin.level);
    host = host.substr(0, colon);
  } else if (config.text("rdzv_backend") == "c10d" && config.find("main_process_port") == nullptr) {
    put("main_process_port", "29400", endpoint->origin.level);
  }
  if (is_bracketed && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || host.find_first_of("/[] ") != std::string_view::npos) {
    return config.add_error(fmt::format("{} is '{}', but must be HOST or HOST:PORT",
                                        endpoint->origin.place, printable(endpoint->text)));
  }
  put("main_process_ip", host, endpoint->origin.level);
}

}  // namespace

void read_torchrun_settings(Config& config, const Environment& environment) {
  read_pet_variables(config, environment);
  split_endpoint(config);
  if (config.integer("num_machines") > 1 && config.find("main_process_ip") == nullptr) {
    config.read_variable(key_named("main_process_ip"), environment, "MASTER_ADDR");
    if (config.find("main_process_port") == nullptr) {
      config.read_variable(key_named("main_process_port"), environment, "MASTER_PORT");
    }
  }
}

}  // namespace accel::detail
