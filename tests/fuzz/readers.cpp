// A libFuzzer target for one of the readers of stored files, chosen by the macro READER.
#include <sys/mman.h>
#include <unistd.h>

#include "checkpoint/storage/stored_checkpoint.hpp"
#include "formats/pickle.hpp"
#include "formats/pt2/program.hpp"
#include "formats/safetensors.hpp"
#include "formats/state_dicts.hpp"
#include "formats/torch_file.hpp"

namespace accel::detail {
namespace {

std::shared_ptr<const InputFile> as_file(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, 0) != 0 ||
      pwrite(descriptor, bytes.data(), bytes.size(), 0) != std::ssize(bytes))
    std::abort();
  return std::make_shared<InputFile>(fmt::format("/proc/self/fd/{}", descriptor));
}

// A tensor with strides of 0 may be far larger than its file. Only its start is read.
void read_all(const StoredTensor& tensor) {
  if (tensor.sparse) {
    for (const auto& part : tensor.sparse->parts) read_all(*part);
    return;
  }
  constexpr int64_t most = 4096;
  const Range start{.end = std::min(tensor.elements, most)};
  std::string bytes(start.size() * tensor.type.bits / 8, '\0');
  tensor.read(start, row_major(tensor.shape), bytes.data());
  if (tensor.elements <= most) tensor.stream([](std::string_view piece) { checksum(piece); });
}

void read_all(const StoredTensors& tensors) {
  for (const auto& [name, tensor] : tensors) read_all(*tensor);
}

void read_all(const Datum& datum) {
  if (datum.kind() == Datum::Kind::Tensor) read_all(*datum.stored());
  if (datum.kind() < Datum::Kind::List || datum.kind() == Datum::Kind::Other) return;
  for (const Datum& item : datum.items()) read_all(item);
}

[[maybe_unused]] void safetensors(std::string_view bytes) {
  const auto file = as_file(bytes);
  read_all(read_safetensors(file));
  read_all(read_parts(std::array{file, file}));
}

[[maybe_unused]] void torch_file(std::string_view bytes) {
  const auto file = as_file(bytes);
  const Datum saved = read_torch_file(file);
  read_all(saved);
  std::vector<Check> checks;
  add_zip_checks(*file, checks);
  for (const Check& check : checks) check.run();
  require_proportionate(saved);
  find_state_dict(saved);
}

// Without the archive around it, whose offsets most changes would break. TorchScript's source, if
// there is any, follows the pickle.
[[maybe_unused]] void pickles(std::string_view bytes) {
  ScriptClasses classes;
  classes.add("__torch__.py", bytes);
  ByteReader reader(bytes);
  const auto make_tensor = [](const PickledTensor& tensor) {
    return std::make_shared<StoredTensor>(*tensor.type, tensor.shape, tensor.strides);
  };
  find_state_dict(unpickle(reader, {.make_tensor = make_tensor, .classes = &classes}));
}

// A manifest gets a valid first line, or next to nothing would pass its checksum.
[[maybe_unused]] void listings(std::string_view bytes) {
  if (bytes.find("weight_map") == std::string_view::npos) {
    const auto rest = bytes.substr(bytes.find('\n') + 1);
    read_manifest(*as_file(fmt::format("{{\"crc32\": \"{:08x}\",\n{}", checksum(rest), rest)));
    return;
  }
  const auto index = as_file(bytes);
  read_index(*index, [](const std::string& name) {
    if (!(Path("/folder") / name).lexically_normal().string().starts_with("/folder/")) std::abort();
    return StoredTensors{{"gain", nullptr}, {"tied", nullptr}};
  });
}

[[maybe_unused]] void exported_archive(std::string_view bytes) {
  const ExportedProgram program = read_exported_program(as_file(bytes));
  for (const auto& tensors : {program.weights, program.constants}) {
    for (const auto& [name, tensor] : tensors) {
      std::string values(std::min<int64_t>(tensor.bytes.size(), 4096), '\0');
      program.archive->read(tensor.record, tensor.bytes.end - std::ssize(values), values);
    }
  }
  for (const std::string& guard : program.guards) {
    if (const auto condition = Expression::parse(guard))
      static_cast<void>(condition->evaluate([](const Expression::Variable&) { return 3; }));
  }
}

// The program and the listing of its weights, a line each. They get an archive with valid
// checksums.
[[maybe_unused]] void exported_program(std::string_view bytes) {
  const size_t end = std::min(bytes.find('\n'), bytes.size());
  std::string archive;
  ZipWriter writer([&](std::string_view piece) { archive += piece; });
  writer.add("a/archive_format", "pt2");
  writer.add("a/archive_version", "0");
  writer.add("a/models/model.json", bytes.substr(0, end));
  writer.add("a/data/weights/model_weights_config.json", bytes.substr(end));
  writer.add("a/data/constants/model_constants_config.json", R"({"config": {}})");
  for (const char number : {'0', '1'})
    writer.add(std::string("a/data/weights/weight_") + number, std::string(16, number));
  writer.finish();
  exported_archive(archive);
}

}  // namespace
}  // namespace accel::detail

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  // Any other exception is a finding.
  try {
    accel::detail::READER({data, size});
  } catch (const accel::Error&) {              // NOLINT(*-empty-catch)
  } catch (const accel::detail::Malformed&) {  // NOLINT(*-empty-catch)
  }
  return 0;
}
