#include "comm/store/store_board.hpp"

#include <unistd.h>

#include <cstdlib>

#include "base/report.hpp"

namespace accel::detail {
namespace {

// Keys: "beats/RANK" counts a rank's signs of life and "beats" those of all, "report/RANK" is its
// last report, "departures" counts the ranks that are gone, and "departure/N" is the Nth of them.
constexpr Seconds beat_interval{0.5};

class StoreBoard final : public Board {
 public:
  StoreBoard(Store store, int rank, int ranks, Seconds patience)
      : store_(std::move(store)), rank_(rank), ranks_(ranks), patience_(patience) {}

  void poll(const Report& own) override try {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_beat_ < beat_interval) return;
    last_beat_ = now;
    store_->set(fmt::format("report/{}", rank_), to_store_value(own.bytes()));
    store_->add(fmt::format("beats/{}", rank_), 1);
    store_->add("beats", 1);
    read_departures();
    watch_neighbour();
  } catch (const c10::Error& error) {
    fail_without_store(error);
  }

  void leave(const Report& own) override { post_departure(rank_, own); }
  Reports departures() override { return departures_; }

  void ask_all() override try {
    asked_at_.clear();
    for (int rank = 0; rank < ranks_; ++rank) asked_at_.push_back(beats_of(rank));
  } catch (const c10::Error& error) {
    fail_without_store(error);
  }

  Reports answers() override try {
    Reports reports;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != rank_ && beats_of(rank) > asked_at_[rank]) reports[rank] = report_of(rank);
    }
    return reports;
  } catch (const c10::Error& error) {
    fail_without_store(error);
  }

  [[nodiscard]] bool allows_threads() const override { return true; }

 private:
  int64_t beats_of(int rank) { return store_->add(fmt::format("beats/{}", rank), 0); }

  Report report_of(int rank) {
    const auto bytes = look_up(*store_, fmt::format("report/{}", rank));
    return bytes ? Report::from(*bytes) : Report{.text = "Accelerator()"};
  }

  void post_departure(int rank, const Report& report) {
    store_->set(fmt::format("departure/{}", store_->add("departures", 1)),
                to_store_value(fmt::format("{} {}", rank, report.bytes())));
  }

  void read_departures() {
    while (const auto entry = look_up(*store_, fmt::format("departure/{}", read_ + 1))) {
      ++read_;
      const int rank = std::stoi(*entry);
      if (rank != rank_) departures_[rank] = Report::from(entry->substr(entry->find(' ') + 1));
    }
  }

  // Each rank watches the one before it. Silence is counted in this rank's own beats, so a job may
  // be suspended as a whole.
  void watch_neighbour() {
    int neighbour = rank_;
    do {
      neighbour = (neighbour + ranks_ - 1) % ranks_;
    } while (departures_.contains(neighbour));
    const std::pair heard(neighbour, beats_of(neighbour));
    silence_ = std::exchange(last_heard_, heard) == heard ? silence_ + beat_interval : Seconds(0);
    if (silence_ < patience_) return;
    departures_[neighbour] = {.state = Report::State::Lost, .text = report_of(neighbour).text};
    post_departure(neighbour, departures_[neighbour]);
  }

  Store store_;
  int rank_;
  int ranks_;
  Seconds patience_;
  std::chrono::steady_clock::time_point last_beat_;
  Reports departures_;
  int64_t read_ = 0;
  std::vector<int64_t> asked_at_;
  std::pair<int, int64_t> last_heard_{-1, 0};
  Seconds silence_{};
};

struct ServedBoard {
  Store store;
  int ranks = 0;
  Seconds patience{};
  pid_t process = 0;
};

ServedBoard& served_board() {
  static auto* const board = new ServedBoard;  // Exit handlers may run after its destructor.
  return *board;
}

// A rank that is failing waits only for the others to read that it has left.
void wait_for_other_ranks(int status, void* /*argument*/) try {
  const ServedBoard& board = served_board();
  if (getpid() != board.process) return;
  const auto all_left = [&] { return board.store->add("departures", 0) >= board.ranks; };
  for (int64_t beats = -1; !poll_until(all_left, status == 0 ? board.patience : Seconds(2));) {
    const int64_t earlier = std::exchange(beats, board.store->add("beats", 0));
    if (status != 0 || beats == earlier) return;
  }
} catch (const c10::Error&) {  // NOLINT(*-empty-catch): then there is no store to keep up.
}

}  // namespace

std::unique_ptr<Board> make_store_board(Store store, int rank, int ranks, Seconds patience) {
  return std::make_unique<StoreBoard>(std::move(store), rank, ranks, patience);
}

bool has_departures(c10d::Store& store, const std::string& prefix) {
  return store.check({prefix + "/departure/1"});
}

void outlast_other_ranks(Store store, int ranks, Seconds patience) {
  if (!served_board().store) on_exit(wait_for_other_ranks, nullptr);
  served_board() = {
      .store = std::move(store), .ranks = ranks, .patience = patience, .process = getpid()};
}

}  // namespace accel::detail
