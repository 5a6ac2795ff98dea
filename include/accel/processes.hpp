// The part of `Accelerator` that concerns processes and collectives.
#pragma once

#include <accel/detail/call_site.hpp>
#include <accel/detail/codec.hpp>
#include <accel/detail/leaves.hpp>
#include <accel/progress.hpp>
#include <accel/state.hpp>

#include <functional>

#include <typeinfo>

namespace accel {

enum class Reduction : std::uint8_t { Sum, Mean, Min, Max };

struct PadOptions {
  int64_t dim = 0;
  double pad_index = 0;    ///< The value to pad with.
  bool pad_first = false;  ///< Pads in front rather than behind.
};

struct SplitOptions {
  /// Repeats the last item until all ranks have equally many, so that `gather` can join the
  /// results.
  bool apply_padding = false;
};

namespace detail {

struct Runtime;

/// Calls marked *collective* must be made by all ranks in the same order. They block, and throw
/// `Mismatch` on all ranks if the ranks' calls differ. Leave out their last argument, `site`.
///
/// The tensor collectives take a tensor, or tensors in nested vectors, maps, tuples and Examples.
/// They return the same structure with new tensors. `gather`, `reduce` and `pad_across_processes`
/// are differentiable. If one rank's loss uses such a result, every rank's loss must.
class Processes {
 public:
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;

  [[nodiscard]] const AcceleratorState& state() const;
  [[nodiscard]] DistributedType distributed_type() const { return state().distributed_type; }
  [[nodiscard]] c10::Device device() const { return state().device; }
  [[nodiscard]] int num_processes() const { return state().num_processes; }
  [[nodiscard]] int process_index() const { return state().process_index; }
  [[nodiscard]] int local_process_index() const { return state().local_process_index; }
  [[nodiscard]] bool use_distributed() const { return num_processes() > 1; }
  [[nodiscard]] bool is_main_process() const { return process_index() == 0; }
  [[nodiscard]] bool is_local_main_process() const { return local_process_index() == 0; }
  [[nodiscard]] bool is_last_process() const { return process_index() == num_processes() - 1; }

  /// Writes the values, separated by spaces, as one line of standard output, once per host.
  template <typename... Values>
  void print(const Values&... values) const {
    if (is_local_main_process()) print_line(join_with_spaces(values...));
  }

  /// The `on_*` calls run `work` only on the ranks that they name. The other ranks do not wait.
  void on_main_process(const std::function<void()>& work) const { on_process(0, work); }
  void on_local_main_process(const std::function<void()>& work) const { on_local_process(0, work); }
  void on_last_process(const std::function<void()>& work) const;
  void on_process(int process_index, const std::function<void()>& work) const;
  void on_local_process(int local_process_index, const std::function<void()>& work) const;

  /// Collective. A barrier: returns once all ranks have called it.
  void wait_for_everyone(CallSite site = CallSite::current()) const;

  /// Collective. Runs `work` on rank 0, and then on the other ranks. If it throws on rank 0, the
  /// others throw too, without running it.
  void main_process_first(const std::function<void()>& work,
                          CallSite site = CallSite::current()) const;
  /// Collective. Like `main_process_first`, but each host's first rank goes first.
  void local_main_process_first(const std::function<void()>& work,
                                CallSite site = CallSite::current()) const;

  /// Returns this rank's contiguous part of a vector, of a tensor's rows, or of each value of a
  /// map. If the items do not split evenly, the first ranks get one more. The tensor-parallel and
  /// pipeline ranks of one model get the same part.
  template <typename T>
  [[nodiscard]] T split_between_processes(const T& items, SplitOptions options = {}) const {
    if constexpr (TensorType<T>) {
      return split_rows(items, options);
    } else if constexpr (MapType<T>) {
      T parts = items;
      for (auto& entry : parts) entry.second = split_between_processes(entry.second, options);
      return parts;
    } else {
      T part;
      for (const int64_t index : own_items(std::ssize(items), options))
        part.push_back(items[index]);
      return part;
    }
  }

  /// Sets a flag that the next `check_trigger` reports on all ranks.
  void set_trigger();
  /// Collective. Returns whether any rank has called `set_trigger`, and clears the flag.
  [[nodiscard]] bool check_trigger(CallSite site = CallSite::current());

  /// Collective. Concatenates the ranks' tensors on dim 0. Shapes must match, except that dim 0 may
  /// differ while a loader's current batch differs in size between ranks. If the tensors require
  /// gradients, the tensor-parallel and pipeline ranks of one model count once.
  template <typename T>
  [[nodiscard]] T gather(T value, CallSite site = CallSite::current()) const {
    const AtCallSite here(site);
    gather_leaves(tensor_leaves(value));
    return value;
  }

  /// Collective. Gathers per-sample results, so that each sample counts once, in the order of the
  /// data. Inside a loader's loop, pass the results of the current batch; after it, those of the
  /// whole loop. Shorter rows are padded with zeros. `value` may also be a vector of objects. The
  /// tensor-parallel and pipeline ranks of one model count once.
  template <typename T>
  [[nodiscard]] T gather_for_metrics(T value, CallSite site = CallSite::current()) const {
    const AtCallSite here(site);
    if constexpr (VectorType<T> && !holds_tensors<T>()) {
      const auto real = real_results(std::ssize(value));
      const T own = pick(std::move(value), real);
      std::vector<int64_t> counts;
      T all = joined<T>(gather_bytes(encode(own), typeid(T), Among::DataRanks), &counts);
      return pick(std::move(all), order_of_results(counts));
    } else {
      gather_leaves_for_metrics(tensor_leaves(value));
      return value;
    }
  }

  /// Collective. Reduces each tensor over the ranks, element by element. Sums of integers are
  /// int64, and their means float64. In a sum, the tensor-parallel and pipeline ranks of one model
  /// count once, and must pass the same values. While a loader's current batch differs in size
  /// between ranks, the mean of a floating-point tensor weights each rank by its number of samples.
  template <typename T>
  [[nodiscard]] T reduce(T value, Reduction reduction = Reduction::Sum,
                         CallSite site = CallSite::current()) const {
    const AtCallSite here(site);
    reduce_leaves(tensor_leaves(value), reduction);
    return value;
  }

  /// Collective. Returns the tensors of rank `from_process`. All ranks must pass the same shapes.
  template <typename T>
  [[nodiscard]] T broadcast(T value, int from_process = 0,
                            CallSite site = CallSite::current()) const {
    const AtCallSite here(site);
    broadcast_leaves(tensor_leaves(value), from_process);
    return value;
  }

  /// Collective. Pads each tensor along `options.dim` to its largest size on any rank. A tensor
  /// without that dim is left as it is.
  template <typename T>
  [[nodiscard]] T pad_across_processes(T value, PadOptions options = {},
                                       CallSite site = CallSite::current()) const {
    const AtCallSite here(site);
    pad_leaves(tensor_leaves(value), options);
    return value;
  }

  /// Collective. Returns a vector of every rank's object, or if the objects are vectors, their
  /// concatenation. Objects are numbers, structs without pointers, strings and tensors, alone or in
  /// vectors, maps, tuples, optionals and Examples. They may differ in size.
  template <typename T>
  [[nodiscard]] auto gather_object(const T& object, CallSite site = CallSite::current()) const {
    const AtCallSite here(site);
    if constexpr (VectorType<T>) {
      return joined<T>(gather_bytes(encode(object), typeid(T), Among::AllRanks));
    } else {
      return gather_object(std::vector<T>(1, object), site);
    }
  }

  /// Collective. Returns the object of rank `from_process`. It takes the types of `gather_object`.
  template <typename T>
  [[nodiscard]] T broadcast_object(const T& object, int from_process = 0,
                                   CallSite site = CallSite::current()) const {
    const AtCallSite here(site);
    return decode<T>(broadcast_bytes(encode(object), typeid(T), from_process));
  }

 protected:
  explicit Processes(std::unique_ptr<Runtime> runtime);
  ~Processes();
  [[nodiscard]] Runtime& runtime() const { return *runtime_; }

 private:
  template <typename T>
  static Leaves tensor_leaves(T& value) {
    static_assert(holds_tensors<T>(),
                  "this value holds no tensor: use gather_object() or "
                  "broadcast_object()");
    return leaves_of(value);
  }

  template <typename Vector>
  static Vector joined(const std::vector<std::string>& encoded,
                       std::vector<int64_t>* counts = nullptr) {
    Vector all;
    for (const auto& bytes : encoded) {
      auto part = decode<Vector>(bytes);
      all.insert(all.end(), part.begin(), part.end());
      if (counts != nullptr) counts->push_back(std::ssize(part));
    }
    return all;
  }

  /// The indices of the items to pick. Unset means all items, in their order.
  using Choice = std::optional<std::vector<int64_t>>;

  template <typename Vector>
  static Vector pick(Vector items, const Choice& choice) {
    if (!choice) return items;
    Vector picked;
    for (const int64_t index : *choice) picked.push_back(std::move(items[index]));
    return picked;
  }

  enum class Among : std::uint8_t { AllRanks, DataRanks };

  static void print_line(std::string_view line);
  void run_first_on(bool goes_first, const std::function<void()>& work) const;
  [[nodiscard]] std::vector<int64_t> own_items(int64_t count, SplitOptions options) const;
  [[nodiscard]] at::Tensor split_rows(const at::Tensor& rows, SplitOptions options) const;
  [[nodiscard]] Choice real_results(int64_t count) const;
  [[nodiscard]] Choice order_of_results(const std::vector<int64_t>& counts) const;
  void gather_leaves(const Leaves& leaves) const;
  void gather_leaves_for_metrics(const Leaves& leaves) const;
  void reduce_leaves(const Leaves& leaves, Reduction reduction) const;
  void broadcast_leaves(const Leaves& leaves, int root) const;
  void pad_leaves(const Leaves& leaves, const PadOptions& options) const;
  [[nodiscard]] std::vector<std::string> gather_bytes(std::string_view bytes,
                                                      const std::type_info& type,
                                                      Among among) const;
  [[nodiscard]] std::string broadcast_bytes(std::string bytes, const std::type_info& type,
                                            int root) const;

  std::unique_ptr<Runtime> runtime_;
};

}  // namespace detail
}  // namespace accel
