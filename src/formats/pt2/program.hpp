#pragma once

#include "formats/pt2/archive.hpp"
#include "formats/pt2/expression.hpp"
#include "formats/pt2/graph_reader.hpp"

namespace accel::detail {

/// What one of the graph's inputs stands for.
struct ProgramInput {
  enum class Kind : std::uint8_t {
    Parameter,
    Buffer,
    UnsavedBuffer,  ///< With `persistent=False`.
    Constant,
    UserTensor,
    UserInteger,
    Unused,  ///< An argument that was no tensor, whose value the export has built in.
  };
  Kind kind{};
  std::string name{};
  /// Only for `UserTensor`.
  std::string dtype{};
  /// Each is a number, a symbol, or a formula over symbols.
  std::vector<Expression> sizes{};
};

/// What `torch.export.save` has written.
struct ExportedProgram {
  /// Its outputs are the user's, and its nodes update the buffers in place.
  Graph graph;
  /// One for each of the graph's inputs.
  std::vector<ProgramInput> inputs;
  ModuleClasses classes;
  /// The kind of device that it was exported on, such as "cpu".
  std::string device = "cpu";

  /// The least and the largest size of each symbol.
  std::map<std::string, std::pair<int64_t, int64_t>> ranges;
  /// What else the graph assumes about its inputs' sizes, in Python.
  std::vector<std::string> guards;

  std::shared_ptr<const Pt2Archive> archive;
  /// The state dict, and the other tensors. Each input that is not the user's is in one of them.
  std::map<std::string, ArchivedTensor> weights;
  std::map<std::string, ArchivedTensor> constants;
};

/// Reads all but the tensors' values, and verifies the whole file. Throws `Damage` that names it.
ExportedProgram read_exported_program(const std::shared_ptr<const InputFile>& file);

}  // namespace accel::detail
