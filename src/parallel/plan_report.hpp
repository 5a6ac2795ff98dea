#pragma once

#include "parallel/model_plan.hpp"

namespace accel::detail {

/// The text of `print_plan`: what is cut and how, what stays whole and why, and each rank's share.
std::string describe_plan(const ModelPlan& plan, const Mesh& mesh);

}  // namespace accel::detail
