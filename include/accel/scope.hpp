#pragma once

#include <functional>
#include <utility>

namespace accel {

class Scope;

namespace detail {
struct ModelTensors;
Scope disable_adapter_of(const ModelTensors& model);
class Monitoring;
class Saving;
}  // namespace detail

/// An RAII guard in place of Python's `with`: a mode or hook stays active until it is destroyed.
class [[nodiscard]] Scope {
 public:
  Scope(Scope&& other) noexcept : leave_(std::exchange(other.leave_, nullptr)) {}
  Scope& operator=(Scope&&) = delete;
  ~Scope() {
    if (leave_) leave_();
  }

 private:
  friend class Accelerator;
  friend class detail::Monitoring;
  friend class detail::Saving;
  friend Scope init_empty_weights();
  friend Scope detail::disable_adapter_of(const detail::ModelTensors& model);
  explicit Scope(std::function<void()> leave) : leave_(std::move(leave)) {}

  std::function<void()> leave_;
};

}  // namespace accel
