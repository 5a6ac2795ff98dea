// Finds the names of modules' parameters and buffers in the TorchScript source that `torch::save`
// and `torch.jit.save` store. Only the source has them. It is searched as text, and never compiled.
#pragma once

#include <map>
#include <set>
#include <string>

namespace accel::detail {

class ScriptClasses {
 public:
  using Names = std::set<std::string, std::less<>>;

  /// Scans one source file. `path` is relative to code/ in the archive. Throws `Malformed`.
  void add(std::string_view path, std::string_view source);

  /// Returns the names of a class's parameters and buffers, or null if it is not a module.
  [[nodiscard]] const Names* weights_of(std::string_view python_module,
                                        std::string_view class_name) const;

 private:
  std::map<std::string, std::map<std::string, Names, std::less<>>, std::less<>> modules_;
  int64_t count_ = 0;
};

}  // namespace accel::detail
