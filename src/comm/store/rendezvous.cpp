#include "comm/store/rendezvous.hpp"

#include "base/report.hpp"
#include "comm/store/admission.hpp"
#include "comm/store/store_board.hpp"
#include "comm/store/store_transport.hpp"

namespace accel::detail {
namespace {

// Returns the prefix of this attempt's keys.
std::string meet(const Rendezvous& rendezvous, Seconds timeout) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    const Store store = store_under(open_store(rendezvous.address, "host", timeout), "accel");
    try {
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
