#include "checkpoint/state/matching.hpp"

#include <regex>

#include "base/text.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::detail {
namespace {

using Matches = std::vector<MatchedState>;

// Python's keys are numbers, or under its FSDP names.
std::string key_of(const Datum& key) {
  return key.kind() == Datum::Kind::Text ? key.text() : std::to_string(key.integer());
}

Matches match_by_name(const std::vector<StateTensor>& weights,
                      const std::vector<const Datum*>& states, const std::vector<Datum>& names,
                      Differences& differences) {
  if (names.size() != states.size()) throw Malformed("its param_names do not fit its params");
  std::map<std::string, size_t> saved;
  for (size_t index = 0; index < names.size(); ++index) saved[names[index].text()] = index;
  std::set<std::string> used;
  Matches matches;
  for (const StateTensor& weight : weights) {
    const size_t before = matches.size();
    for (const std::string& own : weight.names) {
      // Python's DDP wraps a model in an attribute of that name.
      const auto found = saved.contains(own) ? saved.find(own) : saved.find("module." + own);
      if (found == saved.end()) continue;
      used.insert(found->first);
      if (matches.size() == before)
        matches.push_back({&weight, states[found->second], found->first});
    }
    if (matches.size() == before) differences.keys.missing_keys.push_back(weight.names[0]);
  }
  for (const auto& [name, index] : saved) {
    if (!used.contains(name)) differences.keys.unexpected_keys.push_back(name);
  }
  return matches;
}

// Nothing if the state has no tensor of its weight's shape.
std::optional<Shape> shape_in(const Datum* state) {
  for (size_t index = 0; state != nullptr && index < state->keys().size(); ++index) {
    const Datum& item = state->items()[index];
    if (item.kind() == Datum::Kind::Tensor && key_of(state->keys()[index]) != "step")
      return item.tensor()->shape;
  }
  return std::nullopt;
}

bool has_tensors(std::span<const MatchedState> matches) {
  return std::ranges::any_of(matches,
                             [](const auto& match) { return shape_in(match.state).has_value(); });
}

std::vector<Shape> shapes_of(std::span<const MatchedState> matches) {
  std::vector<Shape> shapes;
  for (const MatchedState& match : matches) shapes.push_back(match.weight->layout.sizes);
  return shapes;
}

// What is left of a name without its numbers and the words of torch.nn's own weights, and its place
// among the names that leave the same.
auto stem_and_place(const std::string& name) {
  static const std::regex number(R"(\d{1,18})");
  static const std::regex ordering(R"(\d+|weight|bias|_ih|_hh|_reverse)");
  std::vector<int64_t> place;
  for (std::sregex_iterator found(name.begin(), name.end(), number), end; found != end; ++found)
    place.push_back(std::stoll(found->str()));
  for (const char* word : {"_reverse", "bias", "_hh"})
    place.push_back(name.find(word) != std::string::npos ? 1 : 0);
  return std::pair(std::regex_replace(name, ordering, ""), place);
}

// As "fc1" comes before "fc2" in any program, and a layer's weight before its bias.
bool surely_precedes(const std::string& first, const std::string& second) {
  const auto [first_stem, first_place] = stem_and_place(first);
  const auto [second_stem, second_place] = stem_and_place(second);
  return first_stem == second_stem && first_place < second_place;
}

[[noreturn]] void refuse_lookalikes(std::string_view subject, const std::string& first,
                                    const std::string& second) {
  fail(
      "{}: it does not name its weights, and {} and {} have the same shapes, so their states could "
      "be swapped. In Python, give the optimizer model.named_parameters(), load the checkpoint and "
      "save it again.",
      subject, printable(first), printable(second));
}

// Takes parts of a list, each with a name. No shape would show if two with equal shapes were
// swapped.
class OrderCheck {
 public:
  explicit OrderCheck(std::string_view subject) : subject_(subject) {}

  void add(const std::string& name, std::span<const MatchedState> part) {
    auto& [earlier, had_tensors] = last_alike_[shapes_of(part)];
    if (!earlier.empty() && (had_tensors || has_tensors(part)) && !surely_precedes(earlier, name))
      refuse_lookalikes(subject_, earlier, name);
    earlier = name;
    had_tensors = has_tensors(part);
  }

 private:
  std::string_view subject_;
  std::map<std::vector<Shape>, std::pair<std::string, bool>> last_alike_;
};

// For the weights of one module, whose names begin with the same `skipped` characters.
void require_sure_order(std::span<const MatchedState> rest, size_t skipped,
                        std::string_view subject) {
  const auto child_of = [&](const MatchedState& match) {
    return match.name.substr(0, match.name.find_first_of(".:", skipped));
  };
  OrderCheck children(subject);
  while (!rest.empty()) {
    const std::string child = child_of(rest[0]);
    size_t count = 1;
    while (count < rest.size() && child_of(rest[count]) == child) ++count;
    children.add(child, rest.first(count));
    if (rest[0].name != child) require_sure_order(rest.first(count), child.size() + 1, subject);
    rest = rest.subspan(count);
  }
}

Matches match_without_names(const std::vector<StateTensor>& weights,
                            const std::vector<const Datum*>& states, std::string_view subject) {
  // LibTorch lists a tied weight under each name, and Python once.
  std::set<void*> seen;
  Matches matches;
  for (const StateTensor& weight : weights) {
    if (seen.insert(identity(weight.tensor)).second || weights.size() == states.size())
      matches.push_back({&weight, nullptr, weight.names[0]});
  }
  if (matches.size() != states.size())
    fail("{}: a group has {} weights there and {} here", subject, states.size(), matches.size());

  std::map<Shape, const Datum*> by_shape;
  size_t shaped = 0;
  for (size_t index = 0; index < states.size(); ++index) {
    matches[index].state = states[index];
    if (const auto shape = shape_in(states[index])) {
      by_shape[*shape] = states[index];
      ++shaped;
    }
  }
  const auto shapes = shapes_of(matches);
  const auto fits_one = [&](const auto& entry) {
    return std::ranges::count(shapes, entry.first) == 1;
  };
  if (by_shape.size() == shaped && std::ranges::all_of(by_shape, fits_one)) {
    for (MatchedState& match : matches) match.state = by_shape[match.weight->layout.sizes];
    return matches;
  }
  std::map<Shape, std::string> last_alike;
  for (const MatchedState& match : matches) {
    const std::string earlier = std::exchange(last_alike[match.weight->layout.sizes], match.name);
    if (surely_precedes(match.name, earlier)) refuse_lookalikes(subject, earlier, match.name);
  }
  require_sure_order(matches, 0, subject);
  return matches;
}

}  // namespace

std::vector<Matches> match_groups(std::span<const std::vector<StateTensor>> groups,
                                  const Datum& saved, std::string_view subject,
                                  Differences& differences) {
  const Datum& saved_states = saved.at("state");
  std::map<std::string, const Datum*> by_key;
  for (size_t index = 0; index < saved_states.keys().size(); ++index) {
    const Datum& state = saved_states.items()[index];
    if (!state.keys().empty()) by_key[key_of(saved_states.keys()[index])] = &state;
  }
  std::vector<Matches> matches;
  OrderCheck unnamed_groups(subject);
  for (size_t index = 0; index < groups.size(); ++index) {
    const Datum& group = saved.at("param_groups").items()[index];
    const auto& keys = group.at("params").items();
    std::vector<const Datum*> states;
    states.reserve(keys.size());
    for (const Datum& key : keys) states.push_back(by_key[key_of(key)]);
    const Datum* names = group.find("param_names");
    if (names != nullptr || (!keys.empty() && keys[0].kind() == Datum::Kind::Text)) {
      matches.push_back(match_by_name(groups[index], states,
                                      names != nullptr ? names->items() : keys, differences));
      continue;
    }
    const Matches& unnamed =
        matches.emplace_back(match_without_names(groups[index], states, subject));
    if (!unnamed.empty()) unnamed_groups.add(unnamed[0].name, unnamed);
  }
  return matches;
}

}  // namespace accel::detail
