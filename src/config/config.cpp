#include "config/config.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "config/values.hpp"

namespace accel::detail {

void fail_on(const std::vector<std::string>& problems) {
  if (problems.empty()) return;
  if (problems.size() == 1) throw_error(problems[0]);
  std::string message = fmt::format("{} problems:", problems.size());
  for (const auto& problem :
       std::span(problems).first(std::min(most_problems_shown, problems.size()))) {
    message += "\n  " + problem;
  }
  throw_error(problems.size() > most_problems_shown ? message + "\n  ..." : message);
}

void Config::set(const Key& key, std::string_view text, const Origin& origin) {
  if (!key.row->automatic.empty() && lower_case(trim(text)) == "auto") {
    return set(key, key.row->automatic,
               {.level = Level::Implied, .place = origin.place + " (auto)"});
  }
  const Reading reading = read_value(key, text);
  if (!reading.problem.empty()) return add_error(origin.place + ' ' + reading.problem);
  if (reading.text.empty()) return;
  const Value* earlier = find(key);
  if (earlier == nullptr || earlier->origin.level < origin.level) {
    values_[&key] = {.text = reading.text, .origin = origin};
  } else if (earlier->origin.level == origin.level && earlier->text != reading.text) {
    add_error(fmt::format("{} sets {} to {}, but {} sets it to {}. Keep one of them.", origin.place,
                          key.spelling(), printable(reading.text), earlier->origin.place,
                          printable(earlier->text)));
  }
}

void Config::ignore(const IgnoredKey& key, std::string_view text, std::string_view place) {
  const std::string word = lower_case(trim(text));
  const auto truth = parse_boolean(word);
  const bool is_unset = word.empty() || word == "none" || word == "auto";
  if (is_unset || word == key.fallback || (truth && truth == parse_boolean(key.fallback))) return;
  add_notice(fmt::format("{} is ignored: {}", place, key.reason));
}

void Config::read_variable(const Key& key, const Environment& environment,
                           const std::string& name) {
  set(key, variable_or_empty(environment, name), {.level = Level::Variable, .place = name});
}

void Config::read_variables(const Environment& environment) {
  for (const Key& key : all_keys()) {
    if (key.row->reaches_ranks) read_variable(key, environment, key.variable());
  }
}

void Config::check() const { fail_on(errors_); }

const Value* Config::find(const Key& key) const {
  const auto found = values_.find(&key);
  return found == values_.end() ? nullptr : &found->second;
}

std::string Config::text(std::string_view id) const {
  const Key& key = key_named(id);
  const Value* value = find(key);
  return value != nullptr ? value->text : key.fallback;
}

int64_t Config::integer(std::string_view id) const { return parse_integer(text(id)).value_or(0); }
double Config::number(std::string_view id) const { return parse_number(text(id)).value_or(0); }

int64_t Config::choice(std::string_view id) const {
  const auto choices = choices_of(*key_named(id).row);
  return std::ranges::find(choices, text(id)) - choices.begin();
}

bool Config::applies(const Key& key) const {
  const auto gate = split(key.section->gate, '=');
  return gate.empty() || gate[0] == key.id || text(gate[0]) == gate[1];
}

std::vector<std::string> Config::refusals() const {
  std::vector<std::string> lines;
  for (const auto& [key, value] : values_) {
    if (!applies(*key) || !is_refused(*key, value.text)) continue;
    const std::string& place = value.origin.place;
    const std::string verb =
        value.origin.is_translated ? fmt::format("sets {} to", key->spelling()) : "is";
    lines.push_back(fmt::format("{} {} {}, but accel lacks {}", place, verb, printable(value.text),
                                key->row->lacks));
  }
  return lines;
}

Environment Config::variables() const {
  Environment environment;
  for (const auto& [key, value] : values_) {
    if (key->row->reaches_ranks && applies(*key)) environment[key->variable()] = value.text;
  }
  return environment;
}

}  // namespace accel::detail
