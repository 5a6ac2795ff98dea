#include "data/position.hpp"

#include <accel/detail/codec.hpp>

#include <torch/csrc/jit/serialization/pickle.h>

#include <mutex>

#include "base/integers.hpp"
#include "base/report.hpp"
#include "torch_internals/archives.hpp"

namespace accel::detail {
namespace {

uint64_t seed_of_part(const LoaderPosition& position, int64_t part) {
  return position.parts > 1 ? mix_seed(position.seed, part) : position.seed;
}

uint64_t after_restarts(const LoaderPosition& position, uint64_t seed) {
  return position.restarts == 0 ? seed : mix_seed(seed, position.restarts);
}

// Calls `visit` on each field. A cursor's states come as they are.
template <typename Position, typename Visit>
void visit_position(Position& position, Visit visit) {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  size_t cursors = position.cursors.size();
  each(position.seed, position.draw_seed, position.epoch, position.sweep, position.restarts,
       position.steps, position.is_at_end, position.samples, position.parts, cursors);
  if constexpr (!std::is_const_v<Position>) position.cursors.resize(cursors);
  for (auto& cursor : position.cursors) {
    each(cursor.part, cursor.place, cursor.is_done, cursor.first_state, cursor.state,
         cursor.state_place, cursor.drawn, cursor.drawn_size, cursor.batches_to_skip);
  }
}

}  // namespace

bool LoaderPosition::has_begun() const {
  return std::ranges::any_of(cursors, [](const Cursor& cursor) {
    return cursor.place > 0 || cursor.is_done || cursor.batches_to_skip > 0;
  });
}

// A first try has the order of Accelerate's seedable sampler.
uint64_t LoaderPosition::order_seed(int64_t part) const {
  return after_restarts(*this, seed_of_part(*this, part) + sweep);
}

uint64_t LoaderPosition::generator_seed(int64_t part) const {
  return after_restarts(*this, mix_seed(seed_of_part(*this, part), sweep));
}

std::optional<uint64_t> LoaderPosition::sample_seed(int64_t part) const {
  return draw_seed ? std::optional(mix_seed(reset_seed(), part)) : std::nullopt;
}

uint64_t LoaderPosition::reset_seed() const {
  return after_restarts(*this, mix_seed(draw_seed.value_or(seed), sweep));
}

std::string encode_position(const LoaderPosition& position) {
  std::string encoded;
  Encoder encoder(encoded);
  visit_position(position, [&]<typename Field>(const Field& field) {
    if constexpr (std::same_as<Field, c10::IValue>) {
      const auto bytes = field.isNone() ? std::vector<char>() : torch::jit::pickle_save(field);
      encoder.put(std::string(bytes.begin(), bytes.end()));
    } else {
      encoder.put(field);
    }
  });
  return encoded;
}

LoaderPosition decode_position(std::string_view bytes) {
  Decoder decoder(bytes);
  LoaderPosition position;
  visit_position(position, [&]<typename Field>(Field& field) {
    if constexpr (std::same_as<Field, c10::IValue>) {
      const auto pickled = decoder.get<std::string>();
      if (!pickled.empty())
        field = torch::jit::pickle_load(std::vector(pickled.begin(), pickled.end()));
    } else {
      field = decoder.get<Field>();
    }
  });
  return position;
}

c10::IValue copy_state_of(const Stateful& object) {
  c10::impl::GenericDict entries(c10::StringType::get(), c10::AnyType::get());
  if (object.state_dict) {
    for (const auto& [name, value] : object.state_dict()) entries.insert(name, value);
  } else {
    torch::serialize::OutputArchive archive;
    try {
      object.save(archive);
    } catch (const std::exception& error) {
      // LibTorch's base classes make a program write a save(), whether or not it has a use for one.
      static std::once_flag once;
      std::call_once(once, [&] {
        warn(
            fmt::format("the save() of a stream or sampler has thrown, so its DataLoader will "
                        "resume by reading up to its place again: {}",
                        error.what()));
      });
      return {};
    }
    entries = archive_as_dict(archive);
  }
  return entries.empty() ? c10::IValue() : c10::IValue(entries).deepcopy();
}

void restore_state(const Stateful& object, const c10::IValue& state) {
  if (state.isNone()) return;
  const auto entries = state.deepcopy().toGenericDict();
  if (object.load) return object.load(*dict_as_archive(entries));
  StateDict values;
  for (const auto& entry : entries) values[entry.key().toStringRef()] = entry.value();
  object.load_state_dict(values);
}

}  // namespace accel::detail
