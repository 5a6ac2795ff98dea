// LibTorch prints a module's class like this:
//
//   class Norm(Module):
//     __parameters__ = ["weight", "bias", ]
//     __buffers__ = ["running_mean", ]
#include "formats/script_classes.hpp"

#include <algorithm>

#include "formats/files.hpp"
#include "formats/limits.hpp"

namespace accel::detail {
namespace {

// Removes the text up to the next separator, and the separator, and returns the text.
std::string_view take_until(std::string_view& text, char separator) {
  const auto taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

}  // namespace

void ScriptClasses::add(std::string_view path, std::string_view source) {
  const auto count = [&] {
    if (++count_ <= file_limits::tensors) return;
    throw Malformed("its TorchScript has more classes and weights than the limit of {}",
                    file_limits::tensors);
  };
  std::string python_module(path.substr(0, path.rfind('.')));
  std::ranges::replace(python_module, '/', '.');
  auto& classes = modules_[python_module];
  Names* names = nullptr;
  while (!source.empty()) {
    std::string_view line = take_until(source, '\n');
    if (line.starts_with("class ") && line.ends_with("(Module):")) {
      count();
      take_until(line, ' ');
      names = &classes[std::string(take_until(line, '('))];
    } else if (names != nullptr && (line.starts_with("  __parameters__ = [") ||
                                    line.starts_with("  __buffers__ = ["))) {
      for (take_until(line, '"'); !line.empty(); take_until(line, '"')) {
        count();
        names->emplace(take_until(line, '"'));
      }
    }
  }
}

const ScriptClasses::Names* ScriptClasses::weights_of(std::string_view python_module,
                                                      std::string_view class_name) const {
  const auto classes = modules_.find(python_module);
  if (classes == modules_.end()) return nullptr;
  const auto found = classes->second.find(class_name);
  return found == classes->second.end() ? nullptr : &found->second;
}

}  // namespace accel::detail
