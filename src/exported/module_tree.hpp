#pragma once

#include <accel/exported_model.hpp>

#include "exported/stored_weights.hpp"

namespace accel::detail {

/// The class of the module at this path, as far as the program tells.
std::string class_of(const ExportedProgram& program, const std::string& path);

/// Gives `root` the program's parameters and buffers, in submodules like the Python model's.
/// Returns them under all their names.
TensorsByName build_module_tree(ExportedModule& root, const ExportedProgram& program,
                                const TensorsByName& constants);

}  // namespace accel::detail
