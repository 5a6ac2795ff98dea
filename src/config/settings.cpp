#include "config/settings.hpp"

#include "base/report.hpp"

namespace accel::detail {

std::string Settings::describe() const {
  return fmt::format(
      "gradient_accumulation_steps={} sync_with_dataloader={} broadcast_buffers={} "
      "bucket_cap_mb={} overlap_communication={} transport={}",
      gradient_accumulation_steps, sync_with_dataloader, broadcast_buffers, bucket_cap_mb,
      overlap_communication ? fmt::to_string(*overlap_communication) : "auto",
      transport == Transport::Mpi ? "mpi" : "auto");
}

Settings resolve_settings(const Options& options, const Environment& environment) {
  Settings settings;
  if (const auto found = environment.find("ACCEL_GRADIENT_ACCUMULATION_STEPS");
      found != environment.end()) {
    settings.gradient_accumulation_steps = std::stoll(found->second);
  }
  const auto take = [](auto& setting, const auto& option) {
    if (option) setting = *option;
  };
  take(settings.gradient_accumulation_steps, options.gradient_accumulation_steps);
  take(settings.sync_with_dataloader, options.sync_with_dataloader);
  take(settings.broadcast_buffers, options.broadcast_buffers);
  take(settings.bucket_cap_mb, options.bucket_cap_mb);
  settings.overlap_communication = options.overlap_communication;
  take(settings.transport, options.transport);
  take(settings.timeout, options.timeout);

  const auto require_positive = [](std::string_view name, auto value) {
    if (!(value > 0)) fail("the option {} is {}, but must be positive", name, value);
  };
  require_positive("gradient_accumulation_steps", settings.gradient_accumulation_steps);
  require_positive("bucket_cap_mb", settings.bucket_cap_mb);
  require_positive("timeout", settings.timeout.count());
  return settings;
}

}  // namespace accel::detail
