#include "data/rounds.hpp"

#include <ATen/ops/randperm.h>
#include <fmt/ranges.h>

#include <limits>

#include "base/report.hpp"
#include "torch_internals/generators.hpp"
#include "torch_internals/random_operators.hpp"

namespace accel::detail {
namespace {

// Gives each sample random numbers that depend only on its place in the sweep.
class DatasetReading final : public BatchReading {
 public:
  DatasetReading(uint64_t generator_seed, std::optional<uint64_t> sample_seed,
                 std::vector<int64_t> places)
      : generator_seed_(generator_seed), places_(std::move(places)) {
    if (sample_seed) redirected_.emplace([this, seed = *sample_seed] { return implicit(seed); });
  }

  void turn_to(std::optional<size_t> row) override { row_ = row; }
  [[nodiscard]] std::optional<size_t> row() const { return row_; }

  [[nodiscard]] at::Generator generator_of(size_t row) const override {
    return make_generator(mix_seed(generator_seed_, places_[row]));
  }

 private:
  // What stands in for the global generator: one per row, and a last one for collating the batch.
  at::Generator implicit(uint64_t seed) {
    generators_.resize(places_.size() + 1);
    at::Generator& generator = generators_[row_.value_or(places_.size())];
    if (!generator.defined())
      generator =
          make_generator(row_ ? mix_seed(seed, places_[*row_]) : mix_seed(~seed, places_[0]));
    return generator;
  }

  uint64_t generator_seed_;
  std::vector<int64_t> places_;
  std::optional<size_t> row_;
  std::vector<at::Generator> generators_;
  std::optional<ThreadGenerator> redirected_;
};

class OrderedCutter final : public Cutter {
 public:
  explicit OrderedCutter(CutterRequest request)
      : request_(std::move(request)), cursor_(request_.start.cursors.at(0)) {
    const auto size = request_.source->size();
    if (!size) fail("the dataset's size() is unknown. Give the DataLoader a sampler.");
    samples_ = static_cast<int64_t>(*size);
    if (!request_.options->shuffle || cursor_.is_done) return;
    // The order is the same in both dtypes.
    const bool is_small = samples_ <= std::numeric_limits<int32_t>::max();
    order_ = at::randperm(samples_, make_generator(request_.start.order_seed(cursor_.part)),
                          is_small ? at::kInt : at::kLong);
  }

  std::optional<Round> next() override {
    const int64_t left = cursor_.is_done ? 0 : samples_ - cursor_.place;
    const int64_t count = std::clamp<int64_t>(left, 0, request_.plan.round_size());
    auto rows = request_.plan.deal(count);
    if (rows.empty()) return std::nullopt;
    const int64_t first = std::exchange(cursor_.place, cursor_.place + count);
    std::vector<size_t> indices(count);
    for (int64_t row = 0; row < count; ++row) indices[row] = index_at(first + row);
    return Round{.rows = std::move(rows),
                 .make = read_indices(request_, first, std::move(indices)),
                 .reached = {cursor_}};
  }

 private:
  [[nodiscard]] size_t index_at(int64_t place) const {
    if (!order_.defined()) return place;
    return order_.scalar_type() == at::kInt ? order_.const_data_ptr<int32_t>()[place]
                                            : order_.const_data_ptr<int64_t>()[place];
  }

  CutterRequest request_;
  Cursor cursor_;
  int64_t samples_ = 0;
  at::Tensor order_;
};

class SingleRoundCutter final : public Cutter {
 public:
  explicit SingleRoundCutter(Round round) : round_(std::move(round)) {}
  std::optional<Round> next() override { return std::exchange(round_, {}); }

 private:
  std::optional<Round> round_;
};

}  // namespace

std::unique_ptr<Cutter> cut_in_order(CutterRequest request) {
  return std::make_unique<OrderedCutter>(std::move(request));
}

MakeBatch read_indices(const CutterRequest& request, int64_t place, std::vector<size_t> indices) {
  const int64_t part = request.start.cursors.at(0).part;
  return [source = request.source, generator_seed = request.start.generator_seed(part),
          sample_seed = request.start.sample_seed(part), place,
          indices = std::move(indices)](std::span<const int64_t> rows) {
    std::vector<size_t> chosen(rows.size());
    std::vector<int64_t> places(rows.size());
    for (size_t row = 0; row < rows.size(); ++row) {
      chosen[row] = indices[rows[row]];
      places[row] = place + rows[row];
    }
    DatasetReading reading(generator_seed, sample_seed, std::move(places));
    try {
      return source->fetch(chosen, reading);
    } catch (...) {
      const auto row = reading.row();
      fail_to_read(row ? fmt::format("cannot read sample {}", chosen[*row])
                       : fmt::format("cannot make a batch of the samples {}", chosen));
    }
  };
}

Round failed_round(const BatchPlan& plan, std::exception_ptr error) {
  return {.rows = std::vector<int64_t>(plan.ranks, 1),
          .make = [error = std::move(error)](std::span<const int64_t> /*rows*/) -> Erased {
            std::rethrow_exception(error);
          }};
}

std::unique_ptr<Cutter> cut_to_failure(const BatchPlan& plan, std::string_view what) try {
  fail_to_read(what);
} catch (...) {
  return std::make_unique<SingleRoundCutter>(failed_round(plan, std::current_exception()));
}

void fail_to_read(std::string_view what) {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    throw;  // For find_executable_batch_size.
  } catch (const RankLost&) {
    throw;
  } catch (...) {
    std::throw_with_nested(
        Error(labelled(fmt::format("{}: {}", what, reason_of(std::current_exception())))));
  }
}

std::string reason_of(const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (const c10::Error& exception) {
  return exception.what_without_backtrace();
} catch (const std::exception& exception) {
  return std::string(without_label(exception.what()));
} catch (...) {
  return "an exception that is no std::exception";
}

}  // namespace accel::detail
