#include "config/settings.hpp"

#include "base/report.hpp"
#include "config/config.hpp"

namespace accel::detail {

std::string Settings::describe() const {
  return fmt::format(
      "gradient_accumulation_steps={} gradient_clipping={} sync_with_dataloader={} "
      "broadcast_buffers={} bucket_cap_mb={} overlap_communication={} transport={}",
      gradient_accumulation_steps, gradient_clipping, sync_with_dataloader, broadcast_buffers,
      bucket_cap_mb, overlap_communication ? fmt::to_string(*overlap_communication) : "auto",
      transport == Transport::Mpi ? "mpi" : "auto");
}

Settings resolve_settings(const Options& options, const Environment& environment) {
  Config config;
  config.read_variables(environment);
  const auto take = [&](std::string_view id, const auto& value) {
    config.set(key_named(id), fmt::to_string(value), {.place = fmt::format("the option {}", id)});
  };
  const auto take_if_set = [&](std::string_view id, const auto& option) {
    if (option) take(id, *option);
  };
  take_if_set("gradient_accumulation_steps", options.gradient_accumulation_steps);
  take_if_set("gradient_clipping", options.gradient_clipping);
  take_if_set("sync_with_dataloader", options.sync_with_dataloader);
  take_if_set("broadcast_buffers", options.broadcast_buffers);
  take_if_set("bucket_cap_mb", options.bucket_cap_mb);
  take_if_set("overlap_communication", options.overlap_communication);
  if (options.transport) take("transport", *options.transport == Transport::Mpi ? "mpi" : "auto");
  if (options.timeout) take("timeout", std::min(*options.timeout, Seconds::max()).count());
  config.check();
  fail_on(config.refusals());

  Settings settings{
      .gradient_accumulation_steps = config.integer("gradient_accumulation_steps"),
      .gradient_clipping = config.number("gradient_clipping"),
      .sync_with_dataloader = config.is_true("sync_with_dataloader"),
      .broadcast_buffers = config.is_true("broadcast_buffers"),
      .bucket_cap_mb = config.number("bucket_cap_mb"),
      .transport = config.text("transport") == "mpi" ? Transport::Mpi : Transport::Auto,
      .timeout = Seconds(config.number("timeout"))};
  if (config.find("overlap_communication") != nullptr) {
    settings.overlap_communication = config.is_true("overlap_communication");
  }
  if (config.find("seed") != nullptr) settings.seed = config.integer("seed");
  return settings;
}

}  // namespace accel::detail
