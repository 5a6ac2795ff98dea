#pragma once

#include <source_location>

namespace accel::detail {

/// The last argument of a collective call. Leave it out: it lets errors name the program's line.
using CallSite = std::source_location;

/// While it is alive, errors name `site` as the caller of collectives, on all of accel's threads.
class AtCallSite {
 public:
  explicit AtCallSite(CallSite site);
  AtCallSite(const AtCallSite&) = delete;
  AtCallSite& operator=(const AtCallSite&) = delete;
  ~AtCallSite();

 private:
  CallSite outer_;
};

}  // namespace accel::detail
