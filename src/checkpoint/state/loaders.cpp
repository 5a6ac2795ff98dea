#include "checkpoint/state/loaders.hpp"

#include <ATen/ops/tensor.h>

#include "checkpoint/state/values.hpp"

namespace accel::detail {
namespace {

constexpr int64_t furthest_place = int64_t{1} << 60;

int64_t count_or(const Datum& saved, std::string_view key, int64_t absent) {
  const Datum* found = saved.find(key);
  const int64_t count = found != nullptr ? found->integer() : absent;
  if (count < 0 || count > furthest_place) throw Malformed("its {} is {}", key, count);
  return count;
}

// Inside join_uneven_inputs, a rank that has finished an epoch must come back to its end.
void hold_back(LoaderPosition& position) {
  --position.epoch;
  position.is_at_end = true;
  for (Cursor& cursor : position.cursors)
    cursor = {.part = cursor.part, .is_done = true, .state = cursor.first_state};
}

Datum describe_cursor(const Cursor& cursor, int64_t epoch, Snapshot& snapshot) {
  Datum described = Datum::dict({{"epoch", epoch},
                                 {"done", cursor.is_done},
                                 {"first_state", value_to_datum(cursor.first_state, snapshot)},
                                 {"state", value_to_datum(cursor.state, snapshot)},
                                 {"state_place", cursor.state_place},
                                 {"batches_to_skip", cursor.batches_to_skip}});
  if (cursor.drawn.empty()) return described;
  std::vector<int64_t> indices;
  std::vector<int64_t> sizes;
  for (const auto& batch : cursor.drawn) {
    indices.insert(indices.end(), batch.begin(), batch.end());
    sizes.push_back(std::ssize(batch));
  }
  described.add("drawn", snapshot.hold(at::tensor(indices, at::kLong)));
  described.add("drawn_sizes", snapshot.hold(at::tensor(sizes, at::kLong)));
  described.add("batch_size", cursor.drawn_size);
  return described;
}

std::vector<std::vector<size_t>> read_drawn(const Datum& saved, int64_t samples) {
  const auto read_vector = [&](std::string_view key) {
    const auto values = read_tensor(*saved.at(key).stored()).flatten().to(at::kLong);
    const auto* first = values.const_data_ptr<int64_t>();
    return std::vector<size_t>(first, first + values.numel());
  };
  const auto indices = read_vector("drawn");
  if (samples >= 0 && !indices.empty() &&
      std::cmp_greater_equal(std::ranges::max(indices), samples))
    throw Malformed("its sampler drew an index beyond the data");
  std::vector<std::vector<size_t>> batches;
  std::span rest(indices);
  for (const size_t size : read_vector("drawn_sizes")) {
    if (size == 0 || size > rest.size()) throw Malformed("its sampler's batches are impossible");
    batches.emplace_back(rest.begin(), rest.first(size).end());
    rest = rest.subspan(size);
  }
  return batches;
}

void read_cursor(const Datum& saved, int64_t samples, Cursor& cursor) {
  cursor.is_done = count_or(saved, "done", 0) != 0;
  cursor.state_place = count_or(saved, "state_place", 0);
  cursor.batches_to_skip = count_or(saved, "batches_to_skip", 0);
  if (const Datum* state = saved.find("first_state")) cursor.first_state = datum_to_entries(*state);
  if (const Datum* state = saved.find("state")) cursor.state = datum_to_entries(*state);
  if (saved.find("drawn") == nullptr) return;
  cursor.drawn = read_drawn(saved, samples);
  cursor.drawn_size = count_or(saved, "batch_size", 0);
}

// With the cursors of all parts. The keys that `count_or` reads may be absent.
LoaderPosition read_position(const Datum& saved, const Shape& samples, int data_rank) {
  const Shape places = shape_of(saved.at("places"));
  const Datum* parts = saved.find("parts");
  if (places.empty() || places.size() != samples.size() || std::ranges::min(places) < 0 ||
      std::ranges::max(places) > furthest_place ||
      (parts != nullptr && parts->items().size() != places.size())) {
    throw Malformed("its places are impossible");
  }
  const int64_t epoch = count_or(saved, "epoch", -1);
  LoaderPosition position{.seed = static_cast<uint64_t>(saved.at("seed").integer()),
                          .epoch = epoch,
                          .sweep = count_or(saved, "sweep", epoch),
                          .restarts = count_or(saved, "restarts", 0),
                          .steps = count_or(saved, "steps", 0),
                          .is_at_end = saved.at("at_end").integer() != 0,
                          .parts = std::ssize(places)};
  if (const Datum* seed = saved.find("draw_seed")) position.draw_seed = seed->integer();
  for (int64_t part = 0; part < position.parts; ++part) {
    Cursor& cursor = position.cursors.emplace_back(Cursor{.part = part, .place = places[part]});
    if (parts == nullptr) continue;
    read_cursor(parts->items()[part], samples[part], cursor);
    if (part != data_rank) continue;
    position.epoch = count_or(parts->items()[part], "epoch", epoch);
    position.sweep = std::max<int64_t>(position.sweep + position.epoch - epoch, 0);
  }
  return position;
}

}  // namespace

Datum describe_loader(std::vector<LoaderPosition> positions, Snapshot& snapshot) {
  const LoaderPosition first = std::ranges::min(positions, {}, &LoaderPosition::epoch);
  std::vector<std::pair<const LoaderPosition*, const Cursor*>> owners(first.parts);
  for (LoaderPosition& position : positions) {
    if (position.epoch > first.epoch && !position.has_begun()) hold_back(position);
    for (const Cursor& cursor : position.cursors) {
      if (owners.at(cursor.part).first == nullptr) owners[cursor.part] = {&position, &cursor};
    }
  }
  Datum places = Datum::list();
  Datum samples = Datum::list();
  Datum parts = Datum::list();
  bool is_at_end = true;
  for (const auto& [position, cursor] : owners) {
    places.add(cursor->place);
    samples.add(position->samples);
    parts.add(describe_cursor(*cursor, position->epoch, snapshot));
    is_at_end = is_at_end && position->is_at_end;
  }
  return Datum::dict({{"seed", static_cast<int64_t>(first.seed)},
                      {"epoch", first.epoch},
                      {"at_end", is_at_end},
                      {"places", places},
                      {"samples", samples},
                      {"draw_seed", static_cast<int64_t>(first.draw_seed.value_or(first.seed))},
                      {"sweep", first.sweep},
                      {"restarts", first.restarts},
                      {"steps", first.steps},
                      {"parts", parts}});
}

bool is_of_same_data(const Loader& loader, const Datum& saved) {
  const LoaderSetup& setup = loader.setup();
  const Shape samples = shape_of(saved.at("samples"));
  if (std::ssize(samples) != setup.parts())
    return setup.can_read_any_part() && std::ranges::count(samples, -1) == std::ssize(samples);
  const auto now = setup.samples();
  return !now || *now == samples[setup.data_rank() % setup.parts()];
}

Change plan_loader(Loader& loader, const Datum& saved, std::string_view subject) {
  constexpr std::string_view remedy =
      "To begin an epoch afresh, prepare the loader after the load.";
  const LoaderSetup& setup = loader.setup();
  const Shape samples = shape_of(saved.at("samples"));
  LoaderPosition position = read_position(saved, samples, setup.data_rank());
  const bool is_inside = !position.is_at_end && position.has_begun();
  if (position.parts == setup.parts()) {
    const int64_t then = samples[setup.data_rank() % setup.parts()];
    if (const int64_t now = setup.samples().value_or(-1);
        is_inside && then >= 0 && now >= 0 && then != now) {
      fail("{}: it stopped in the middle of {} samples, but there are now {}. {}", subject, then,
           now, remedy);
    }
  } else if (!is_inside) {
    position.parts = setup.parts();
    position.cursors.clear();
  } else if (!setup.can_read_any_part()) {
    fail("{}: it stopped in the middle of data in {} part(s), but this is in {}. {}", subject,
         position.parts, setup.parts(), remedy);
  }
  return [&loader, position] { loader.move_to(position); };
}

}  // namespace accel::detail
