#include "comm/mpi/mpi_board.hpp"

#include <list>

#include "comm/watch/watch.hpp"

namespace accel::detail {
namespace {

enum Tag : std::uint8_t { Question, Answer, Departure };

// Ranks stop listening at different times, so messages can be left over. Open MPI would deliver
// those to the next communicator that gets the same number. So a channel is never freed: it serves
// all boards on its parent in turn, and each message says which one it is for.
struct Channel {
  struct Sent {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void send(int rank, Tag tag, const Report& report) {
    Sent& message = sent.emplace_back(Sent{.bytes = generation() + report.bytes()});
    MPI_Isend(message.bytes.data(), static_cast<int>(message.bytes.size()), MPI_BYTE, rank, tag,
              comm, &message.request);
  }

  void receive_all(const std::function<void(int rank, int tag, const Report&)>& take) {
    for (;;) {
      int found = 0;
      MPI_Status status;
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &found, &status);
      // A first probe may only fetch the message.
      if (found == 0) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &found, &status);
      if (found == 0) break;
      int size = 0;
      MPI_Get_count(&status, MPI_BYTE, &size);
      std::string bytes(size, '\0');
      MPI_Recv(bytes.data(), size, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, comm,
               MPI_STATUS_IGNORE);
      if (!bytes.starts_with(generation())) continue;
      take(status.MPI_SOURCE, status.MPI_TAG, Report::from(bytes.substr(generation().size())));
    }
    sent.remove_if([](Sent& message) {
      int done = 0;
      MPI_Test(&message.request, &done, MPI_STATUS_IGNORE);
      return done != 0;
    });
  }

  [[nodiscard]] std::string generation() const { return std::to_string(boards) + ':'; }

  MPI_Comm comm = MPI_COMM_NULL;
  int64_t boards = 0;
  std::list<Sent> sent;
};

std::list<Channel>& all_channels() {
  static auto* const channels = new std::list<Channel>;  // MPI may end after static objects.
  return *channels;
}

// MPI_Finalize first deletes the attributes of MPI_COMM_SELF. The host program may call it while
// the Accelerator is alive.
int before_finalize(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*extra*/) {
  Watch::leave_job();
  for (Channel& channel : all_channels()) channel.receive_all([](auto&&...) {});
  return MPI_SUCCESS;
}

Channel& channel_of(MPI_Comm parent) {
  static const int key = [] {
    int made = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, before_finalize, &made, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, made, nullptr);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &made, nullptr);
    return made;
  }();
  Channel* channel = nullptr;
  int found = 0;
  MPI_Comm_get_attr(parent, key, static_cast<void*>(&channel), &found);
  if (found != 0) return *channel;
  channel = &all_channels().emplace_back();
  MPI_Comm_dup(parent, &channel->comm);
  MPI_Comm_set_errhandler(channel->comm, MPI_ERRORS_RETURN);
  MPI_Comm_set_attr(parent, key, channel);
  return *channel;
}

class MpiBoard final : public Board {
 public:
  explicit MpiBoard(MPI_Comm parent) : channel_(channel_of(parent)) {
    ++channel_.boards;
    MPI_Comm_rank(parent, &rank_);
    MPI_Comm_size(parent, &ranks_);
  }

  void poll(const Report& own) override {
    channel_.receive_all([&](int rank, int tag, const Report& report) {
      if (tag == Question) return channel_.send(rank, Answer, own);
      (tag == Answer ? answers_ : departures_)[rank] = report;
    });
  }

  void leave(const Report& own) override {
    poll(own);
    send_to_all(Departure, own);
    // Over TCP, a first message needs a few calls on both sides.
    const auto all_sent = [&] {
      poll(own);
      return channel_.sent.empty();
    };
    wait_until(all_sent, Seconds(1));
  }

  Reports departures() override { return departures_; }

  void ask_all() override {
    answers_.clear();
    send_to_all(Question, {});
  }

  Reports answers() override { return answers_; }
  [[nodiscard]] bool allows_threads() const override { return mpi_allows_threads(); }

 private:
  void send_to_all(Tag tag, const Report& report) {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank != rank_ && !departures_.contains(rank)) channel_.send(rank, tag, report);
    }
  }

  Channel& channel_;
  int rank_ = 0;
  int ranks_ = 0;
  Reports answers_;
  Reports departures_;
};

}  // namespace

bool mpi_allows_threads() {
  int level = 0;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}

std::unique_ptr<Board> make_mpi_board(MPI_Comm parent) {
  return std::make_unique<MpiBoard>(parent);
}

}  // namespace accel::detail
