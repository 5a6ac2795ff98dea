// The TorchScript source in a file from LibTorch's `torch::save` or from `torch.jit.save`. It alone
// says which of a module's tensors are parameters and buffers. It is searched, and never compiled.
#pragma once

#include <map>
#include <set>
#include <string>

namespace accel::detail {

class ScriptClasses {
 public:
  using Names = std::set<std::string, std::less<>>;

  /// `path` is that of the source below code/, such as "__torch__/nn/linear.py". Throws
  /// `Malformed`.
  void add(std::string_view path, std::string_view source);

  /// The parameters and buffers of a class, or null if it is no module.
  [[nodiscard]] const Names* weights_of(std::string_view python_module,
                                        std::string_view class_name) const;

 private:
  std::map<std::string, std::map<std::string, Names, std::less<>>, std::less<>> modules_;
  int64_t count_ = 0;
};

}  // namespace accel::detail
