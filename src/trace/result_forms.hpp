// What an operator will return, found without its operands' values.
#pragma once

#include <unordered_map>

#include "torch_internals/interception.hpp"
#include "torch_internals/placeholder.hpp"

namespace accel::detail {

struct ResultForm {
  /// Nothing for an undefined tensor.
  std::optional<TensorForm> form{};
  /// The argument whose memory it uses.
  std::optional<size_t> alias_of{};
};

/// For each of an operator's results, its one tensor or those of its list.
using ResultForms = std::vector<std::vector<ResultForm>>;

/// Appends bytes that tell this form from any other.
void append_form(std::string& key, const TensorForm& form);

template <typename Number>
void append_number(std::string& key, Number number) {
  key.append(std::bit_cast<std::array<char, sizeof(Number)>>(number).data(), sizeof(Number));
}

/// Most operators have no meta kernel in LibTorch. So each new kind of call runs once on zeros,
/// which also gives it the dtypes and strides of autocast and of the device's own kernel.
class ResultFormCache {
 public:
  /// Null if the results' shapes depend on values, if one is no dense tensor, or if the operator
  /// throws. It stays valid until the next call.
  const ResultForms* find(const Operation& operation);

 private:
  std::unordered_map<std::string, std::optional<ResultForms>> known_;
};

}  // namespace accel::detail
