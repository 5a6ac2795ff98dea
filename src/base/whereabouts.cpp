#include "base/whereabouts.hpp"

#include <fmt/format.h>

#include <atomic>

namespace accel::detail {
namespace {

std::atomic<CallSite> open_site;
std::atomic<CallSite> ended_site;

}  // namespace

AtCallSite::AtCallSite(CallSite site) : outer_(open_site.exchange(site)) {}
AtCallSite::~AtCallSite() {
  if (const CallSite own = open_site.exchange(outer_); own.line() != 0) ended_site = own;
}

Whereabouts Whereabouts::now() {
  const CallSite open = open_site;
  if (open.line() == 0) return {.site = ended_site};
  return {.site = open, .is_inside = true};
}

std::string Whereabouts::text() const {
  if (site.line() == 0) return {};
  return fmt::format(" {} {}:{}", is_inside ? "at" : "after", site.file_name(), site.line());
}

}  // namespace accel::detail
