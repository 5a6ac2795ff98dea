#include "comm/store/rendezvous.hpp"

#include <random>
#include <thread>

#include "base/fingerprint.hpp"
#include "base/report.hpp"
#include "base/sockets.hpp"
#include "base/text.hpp"
#include "comm/store/store_board.hpp"
#include "comm/store/store_transport.hpp"

namespace accel::detail {
namespace {

// Rank 0 posts an "offer". Each rank of that job counts itself in "ATTEMPT/claims/RANK", and rank 0
// then posts "ATTEMPT/verdict". A store can hold the keys of an earlier attempt, since torchrun's
// outlives a restart. There a rank is not the first to claim its place, so it waits for a new
// offer.
constexpr std::string_view admitted = "admitted";

// Anyone who reaches the port can read it, so it holds only fingerprints.
struct StoreOffer {
  std::string attempt;
  std::string job;
  std::string host;
  std::string folder;

  static StoreOffer of(const Rendezvous& rendezvous) {
    const auto hide = [](const std::string& text) {
      return std::to_string(text_fingerprint(text));
    };
    std::random_device random;
    return {.attempt = fmt::format("{:08x}{:08x}", random(), random()),
            .job = hide(fmt::format("{} {}", rendezvous.ranks, rendezvous.job.name)),
            .host = hide(host_name()),
            .folder = hide(rendezvous.job.folder)};
  }
  static StoreOffer from(std::string_view text) {
    auto fields = split(text, ' ');
    fields.resize(4);
    return {.attempt = fields[0], .job = fields[1], .host = fields[2], .folder = fields[3]};
  }

  [[nodiscard]] std::string text() const {
    return fmt::format("{} {} {} {}", attempt, job, host, folder);
  }
  [[nodiscard]] bool is_job_of(const StoreOffer& other) const {
    return job == other.job && (host != other.host || folder == other.folder);
  }
  [[nodiscard]] std::string key(std::string_view name) const {
    return fmt::format("{}/{}", attempt, name);
  }
  [[nodiscard]] std::string claims(int rank) const { return key(fmt::format("claims/{}", rank)); }
};

[[noreturn]] void fail_on_shared_port(const Rendezvous& rendezvous, std::string_view how) {
  fail("another job uses {}:{}: {}. Give each job its own main_process_port or MASTER_PORT.",
       rendezvous.address.host, rendezvous.address.port, how);
}

constexpr std::string_view how_jobs_differ =
    "another command line, other settings, another number of ranks or another working directory "
    "(ranks of one job that differ in these need the same ACCEL_JOB_ID)";

// Rank 0 waits for the others, and returns a name that no earlier attempt at the job had.
std::string admit_ranks(c10d::Store& store, const Rendezvous& rendezvous, Seconds timeout) {
  const StoreOffer offer = StoreOffer::of(rendezvous);
  store.set("offer", to_store_value(offer.text()));
  std::vector<int> absent;
  for (int rank = 1; rank < rendezvous.ranks; ++rank) absent.push_back(rank);
  OneTimeWarning about_strangers;
  const auto all_claimed = [&] {
    if (store.check({offer.key("stranger")})) {
      about_strangers(fmt::format("a process was not admitted, since it has {}", how_jobs_differ));
    }
    std::erase_if(absent, [&](int rank) { return store.check({offer.claims(rank)}); });
    return absent.empty();
  };
  if (!poll_until(all_claimed, timeout)) {
    throw RankLost(labelled(fmt::format(
        "waited {:g} s for {} to start. Start every machine's ranks with the same main_process_ip "
        "and main_process_port.",
        timeout.count(), describe_ranks(absent))));
  }
  // Two copies of one command differ in nothing. If they start together, a rank comes twice.
  if (rendezvous.job.may_have_twin) std::this_thread::sleep_for(Seconds(1));
  for (int rank = 1; rank < rendezvous.ranks && !rendezvous.is_served; ++rank) {
    if (store.add(offer.claims(rank), 0) == 1) continue;
    const std::string verdict = fmt::format("two processes came as rank {}", rank);
    store.set(offer.key("verdict"), to_store_value(verdict));
    std::this_thread::sleep_for(Seconds(1));  // The store ends with this process.
    fail_on_shared_port(rendezvous, verdict);
  }
  store.set(offer.key("verdict"), to_store_value(admitted));
  return offer.attempt;
}

// The other ranks get the same name, or throw if the store belongs to another job.
std::string ask_for_admission(c10d::Store& store, const Rendezvous& rendezvous, Seconds timeout) {
  const StoreOffer own = StoreOffer::of(rendezvous);
  StoreOffer offer;
  bool is_first = false;
  auto offered_at = std::chrono::steady_clock::now();
  const auto is_admitted = [&] {
    const auto text = look_up(store, "offer");
    if (!text) return false;
    if (*text != offer.text()) {
      offer = StoreOffer::from(*text);
      offered_at = std::chrono::steady_clock::now();
      is_first = offer.is_job_of(own) && store.add(offer.claims(rendezvous.rank), 1) == 1;
    }
    const auto verdict = look_up(store, offer.key("verdict"));
    if (is_first && verdict == admitted) return true;
    // An earlier attempt or program of this job may still be ending.
    if (verdict && (rendezvous.is_served || has_departures(store, offer.key("board"))))
      return false;
    if (!offer.is_job_of(own)) {
      store.set(offer.key("stranger"), to_store_value(own.job));
      fail_on_shared_port(rendezvous, fmt::format("its rank 0 has {}", how_jobs_differ));
    }
    if (verdict && verdict != admitted) fail_on_shared_port(rendezvous, *verdict);
    // If this process replaces one that has died, the board says so within the patience.
    if (verdict && std::chrono::steady_clock::now() - offered_at > 2 * rendezvous.patience) {
      fail_on_shared_port(rendezvous, "it has all of its ranks");
    }
    return false;
  };
  if (!poll_until(is_admitted, timeout))
    throw RankLost(labelled(fmt::format("waited {:g} s for all ranks to start", timeout.count())));
  return offer.attempt;
}

// Returns the prefix of this attempt's keys.
std::string meet(const Rendezvous& rendezvous, Seconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    const Store whole = open_store(rendezvous.address, "host", timeout);
    const Store store = store_under(whole, "accel");
    try {
      // After an error, ProcessGroupNCCL sets this key outside all prefixes. In a store that
      // outlives the attempt, its monitor would find the key and abort each later one.
      if (rendezvous.rank == 0) whole->deleteKey("exception_dump");
      return "accel/" + (rendezvous.rank == 0 ? admit_ranks(*store, rendezvous, timeout)
                                              : ask_for_admission(*store, rendezvous, timeout));
    } catch (const c10::Error& error) {
      // It may have been the server of an attempt that was still ending.
      if (std::chrono::steady_clock::now() - start > timeout) fail_without_store(error);
      forget_open_stores();
    }
  }
}

}  // namespace

StoreConnection connect_store(const Rendezvous& rendezvous, const std::shared_ptr<Watch>& watch) {
  const bool serves = rendezvous.rank == 0 && !rendezvous.is_served;
  if (serves) serve_store(rendezvous.address);
  const std::string prefix = meet(rendezvous, watch->timeout());
  const auto connection = [&](const char* use) {
    return store_under(open_store(rendezvous.address, use, watch->timeout()),
                       fmt::format("{}/{}", prefix, use));
  };
  // All are opened before any rank can be taken for dead.
  const Store board = connection("board");
  Store for_gpus = connection("gpus");
  auto transport = make_store_transport(
      connection("host"), Membership::of_job(rendezvous.rank, rendezvous.ranks, watch));

  if (serves) outlast_other_ranks(board, rendezvous.ranks, rendezvous.patience);
  watch->attach(make_store_board(board, rendezvous.rank, rendezvous.ranks, rendezvous.patience),
                rendezvous.rank, rendezvous.ranks, rendezvous.patience);
  return {.store = std::move(for_gpus), .transport = std::move(transport)};
}

}  // namespace accel::detail
