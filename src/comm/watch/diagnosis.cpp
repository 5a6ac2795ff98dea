#include "comm/watch/diagnosis.hpp"

#include <algorithm>

#include "base/report.hpp"

namespace accel::detail {

std::string lines_by_rank(const std::map<int, std::string>& texts) {
  std::vector<std::pair<std::string_view, std::vector<int>>> groups;
  for (const auto& entry : texts) {
    auto group =
        std::ranges::find_if(groups, [&](auto& known) { return known.first == entry.second; });
    if (group == groups.end()) group = groups.insert(group, {entry.second, {}});
    group->second.push_back(entry.first);
  }
  std::string lines;
  for (const auto& [text, ranks] : groups) {
    lines += fmt::format("  {}: {}\n", describe_ranks(ranks), text);
  }
  return lines;
}

std::string explain_timeout(Seconds timeout, const Survey& survey) {
  using enum Report::State;
  std::vector<int> absent;
  std::map<int, std::string> texts;
  for (const int rank : survey.others) {
    const auto found = survey.reports.find(rank);
    if (found == survey.reports.end()) {
      texts[rank] = "no answer; last seen in " + survey.last_meeting;
    } else if (const Report& report = found->second;
               report.state == Waiting || report.state == GaveUp) {
      texts[rank] = "waiting in " + report.text;
      continue;
    } else {
      texts[rank] = (report.state == Working ? "last did " : "left after ") + report.text;
    }
    absent.push_back(rank);
  }
  return fmt::format(
      "waited {:g} s for {} in {}\n{}If a rank is only slow, raise the timeout option.",
      timeout.count(), absent.empty() ? "the other ranks" : describe_ranks(absent),
      survey.waiting_in, lines_by_rank(texts));
}

std::string explain_departure(int rank, const Report& report, std::string_view waiting_in) {
  using enum Report::State;
  if (report.state == Lost) {
    return fmt::format("rank {} has died, or its host cannot be reached. It last did {}.", rank,
                       report.text);
  }
  if (report.state == GaveUp) {
    return fmt::format("rank {} gave up waiting in {}, so this rank cannot finish {}", rank,
                       report.text, waiting_in);
  }
  return fmt::format(
      "rank {} left the job{} while this rank waits for it in {}\n  rank {}: last did {}\n{}", rank,
      report.state == Threw ? " with an exception" : "", waiting_in, rank, report.text,
      report.state == Threw
          ? "That exception is the cause."
          : "Every rank must make the same calls. If their data differs in length, use "
            "join_uneven_inputs().");
}

}  // namespace accel::detail
