#include "checkpoint/safetensors_header.hpp"

#include <nlohmann/json.hpp>

#include <array>
#include <cerrno>
#include <fstream>
#include <limits>
#include <map>

#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

using nlohmann::json;

// The file starts with the header's length, in little-endian order.
constexpr int64_t prefix_bytes = 8;
// The limit of the reference implementation.
constexpr uint64_t most_header_bytes = 100'000'000;

struct Damage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

int64_t bits_of(const std::string& dtype) {
  static const std::map<std::string, int64_t> widths{
      {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
      {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
      {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
      {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
      {"I64", 64},        {"U64", 64}};
  const auto found = widths.find(dtype);
  if (found == widths.end()) throw Damage(fmt::format("the unknown dtype {}", printable(dtype)));
  return found->second;
}

std::vector<int64_t> counts_in(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) throw Damage(fmt::format("no list '{}'", key));
  std::vector<int64_t> counts;
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      throw Damage(fmt::format("something other than a count in '{}'", key));
    }
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

StoredTensor read_entry(const json& entry, Range data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) throw Damage("no dtype");
  StoredTensor tensor{.name = {},
                      .dtype = dtype->get<std::string>(),
                      .shape = counts_in(entry, "shape"),
                      .elements = 1,
                      .bytes = {}};
  const auto offsets = counts_in(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > data.size()) {
    throw Damage("offsets outside the file, which may have been cut short");
  }
  tensor.bytes = {.begin = data.begin + offsets[0], .end = data.begin + offsets[1]};
  bool overflows = false;
  for (const int64_t size : tensor.shape) {
    overflows = overflows || __builtin_mul_overflow(tensor.elements, size, &tensor.elements);
  }
  int64_t bits = 0;
  overflows = overflows || __builtin_mul_overflow(tensor.elements, bits_of(tensor.dtype), &bits);
  if (overflows || bits % 8 != 0 || bits / 8 != tensor.bytes.size()) {
    throw Damage("a shape that does not fit its bytes");
  }
  return tensor;
}

std::vector<StoredTensor> read_header(std::istream& file, int64_t file_bytes) {
  std::array<char, prefix_bytes> prefix{};
  if (!file.read(prefix.data(), prefix_bytes)) throw Damage("it is too short");
  uint64_t length = 0;
  for (size_t index = prefix.size(); index-- > 0;) {
    length = (length << 8U) | static_cast<uint8_t>(prefix[index]);
  }
  if (length > most_header_bytes || std::cmp_greater(length, file_bytes - prefix_bytes)) {
    throw Damage(fmt::format("it announces a header of {} bytes", length));
  }
  std::string text(length, '\0');
  if (!file.read(text.data(), std::ssize(text))) throw Damage("its header cannot be read");
  const auto limit_depth = [](int depth, json::parse_event_t /*event*/, json& /*value*/) {
    if (depth > 3) throw Damage("its header is nested too deeply");
    return true;
  };
  const auto header = json::parse(text, limit_depth, /*allow_exceptions=*/false);
  if (!header.is_object()) throw Damage("its header is not a JSON object");

  std::vector<StoredTensor> tensors;
  const Range data{.begin = prefix_bytes + std::ssize(text), .end = file_bytes};
  for (const auto& entry : header.items()) {
    if (entry.key() == "__metadata__") continue;
    try {
      tensors.emplace_back(read_entry(entry.value(), data)).name = entry.key();
    } catch (const Damage& damage) {
      throw Damage(fmt::format("{} has {}", printable(entry.key()), damage.what()));
    }
  }
  return tensors;
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const std::filesystem::path& path) {
  const std::string name = printable(path.string());
  std::error_code error;
  const auto bytes = static_cast<int64_t>(file_size(path, error));
  if (error) fail("cannot read {}: {}", name, error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read {}: {}", name, std::generic_category().message(errno));
  try {
    return read_header(file, bytes);
  } catch (const Damage& damage) {
    fail("{} is not a whole safetensors file: {}", name, damage.what());
  }
}

}  // namespace accel::detail
