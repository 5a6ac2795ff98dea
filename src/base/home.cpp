#include "base/home.hpp"

#include <pwd.h>
#include <unistd.h>

#include <vector>

#include "base/environment.hpp"

namespace accel::detail {
namespace {

// Empty if the user is unknown.
std::string home_of(const std::string& user) {
  if (user.empty()) {
    if (std::string home = read_environment()["HOME"]; !home.empty()) return home;
  }
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> text(size_t{64} << 10);
  user.empty() ? getpwuid_r(getuid(), &entry, text.data(), text.size(), &found)
               : getpwnam_r(user.c_str(), &entry, text.data(), text.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

}  // namespace

std::filesystem::path expand_home(const std::filesystem::path& path) {
  if (!path.native().starts_with('~')) return path;
  const std::string first = *path.begin();
  const std::string home = home_of(first.substr(1));
  return home.empty() ? path : std::filesystem::path(home + path.native().substr(first.size()));
}

}  // namespace accel::detail
