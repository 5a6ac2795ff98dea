#include "exported/module_tree.hpp"

#include <unordered_set>

#include "base/text.hpp"
#include "formats/limits.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

class TreeBuilder {
 public:
  TreeBuilder(ExportedModule& root, const ExportedProgram& program)
      : program_(program), modules_{{"", &root}} {}

  void add(const std::string& name, const at::Tensor& tensor, ProgramInput::Kind kind) {
    if (!tensors.try_emplace(name, tensor).second) return;
    if (std::ranges::count(name, '.') > file_limits::module_depth) {
      fail("its modules are nested too deeply: the limit is {} levels", file_limits::module_depth);
    }
    ExportedModule& module = module_at(std::string(parent_path(name)));
    const std::string own = name.substr(name.rfind('.') + 1);
    const bool is_parameter = kind == ProgramInput::Kind::Parameter;
    if (kind == ProgramInput::Kind::UnsavedBuffer) module.unsaved_buffers.push_back(own);
    if (!registered_.insert(identity(tensor)).second) {
      (is_parameter ? module.tied_parameters : module.tied_buffers).emplace_back(own, tensor);
    } else if (is_parameter) {
      module.register_parameter(own, tensor, tensor.requires_grad());
    } else {
      module.register_buffer(own, tensor);
    }
  }

  TensorsByName tensors;

 private:
  ExportedModule& module_at(const std::string& path) {
    if (const auto found = modules_.find(path); found != modules_.end()) return *found->second;
    const auto module =
        module_at(std::string(parent_path(path)))
            .register_module(path.substr(path.rfind('.') + 1),
                             std::make_shared<ExportedModule>(class_of(program_, path)));
    return *(modules_[path] = module.get());
  }

  const ExportedProgram& program_;
  std::map<std::string, ExportedModule*> modules_;
  std::unordered_set<void*> registered_;
};

std::vector<at::Tensor> find_sparse_tables(const ExportedProgram& program,
                                           const TensorsByName& state) {
  std::map<size_t, std::string> parameters;
  for (size_t index = 0; index < program.inputs.size(); ++index) {
    if (program.inputs[index].kind == ProgramInput::Kind::Parameter)
      parameters[program.graph.inputs[index].index] = program.inputs[index].name;
  }
  std::vector<at::Tensor> tables;
  for (const Node& node : program.graph.nodes) {
    const Argument* sparse = node.input("sparse");
    const Argument* weight = node.input("weight");
    if (sparse == nullptr || weight == nullptr || sparse->as<bool>() == nullptr ||
        !*sparse->as<bool>())
      continue;
    weight->for_each_value([&](ValueId value) {
      if (parameters.contains(value.index)) tables.push_back(state.at(parameters.at(value.index)));
    });
  }
  return tables;
}

}  // namespace

std::string class_of(const ExportedProgram& program, const std::string& path) {
  const auto found = program.classes.find(path);
  return found != program.classes.end() ? found->second : "torch.nn.Module";
}

TensorsByName build_module_tree(ExportedModule& root, const ExportedProgram& program,
                                const TensorsByName& constants) {
  using enum ProgramInput::Kind;
  const TensorsByName weights = make_tensors(program.archive, program.weights);
  TreeBuilder builder(root, program);
  // The inputs have Python's order, which an optimizer's saved state goes by.
  for (const ProgramInput& input : program.inputs) {
    if (input.kind >= Constant) continue;
    const TensorsByName& tensors = weights.contains(input.name) ? weights : constants;
    builder.add(input.name, tensors.at(input.name), input.kind);
  }
  for (const auto& [name, tensor] : weights)
    builder.add(name, tensor, program.weights.at(name).is_parameter ? Parameter : Buffer);
  root.sparse_tables = find_sparse_tables(program, builder.tensors);
  return std::move(builder.tensors);
}

}  // namespace accel::detail
