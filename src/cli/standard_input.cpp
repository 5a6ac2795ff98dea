#include "cli/standard_input.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <climits>
#include <cstring>

#include "base/report.hpp"
#include "base/variables.hpp"
#include "cli/job_command.hpp"

namespace accel::detail {
namespace {

// Calls `bind` or `connect`. The name is in Linux's abstract namespace, so it leaves no file.
File local_socket(const Environment& environment, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  variable_or_empty(environment, input_variable)
      .copy(&address.sun_path[1], sizeof address.sun_path - 1);
  File own(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (attach(own.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return File();
  return own;
}

bool is_from_this_user(const File& connection) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

// A message of one byte that carries a descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec data{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

void hand_out_input(int listener) {
  const File connection(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
  if (!is_from_this_user(connection)) return;
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int input = STDIN_FILENO;
  std::memcpy(CMSG_DATA(rights), &input, sizeof input);
  sendmsg(connection.get(), &message.header, MSG_NOSIGNAL);
}

// Rank 0 may be on another host, where only mpirun reaches it. mpirun can read a file from a
// position of its own, but would empty a pipe.
File input_for_mpirun(const Placement& placement) {
  struct stat facts{};
  if (!is_on_this_machine(placement) && fstat(STDIN_FILENO, &facts) == 0 &&
      S_ISREG(facts.st_mode)) {
    File again(open("/proc/self/fd/0", O_RDONLY | O_CLOEXEC));
    if (lseek(again.get(), lseek(STDIN_FILENO, 0, SEEK_CUR), SEEK_SET) >= 0) return again;
  }
  return File(open("/dev/null", O_RDONLY | O_CLOEXEC));
}

}  // namespace

JobInput::JobInput(Command& command, const Placement& placement) {
  if (placement.starter != Starter::None && isatty(STDIN_FILENO) != 0) {
    Pipe pipe;
    given_ = std::move(pipe.reader);
    typed_ = std::move(pipe.writer);
  } else if (placement.starter == Starter::Mpirun) {
    given_ = input_for_mpirun(placement);
    listener_ = local_socket(command.environment, bind);
    if (listen(listener_.get(), 1) != 0) fail("cannot make a local socket for standard input");
  }
  command.streams[0] = given_.get();
}

void JobInput::serve_in(Parent& parent) {
  if (listener_.get() < 0) return;
  parent.when_readable(std::move(listener_), [](int listener) {
    hand_out_input(listener);
    return true;
  });
}

void JobInput::relay_terminal() {
  pollfd terminal{STDIN_FILENO, POLLIN, 0};
  pollfd room{typed_.get(), POLLOUT, 0};
  if (typed_.get() < 0 || tcgetpgrp(STDIN_FILENO) != getpgrp()) return;
  if (poll(&terminal, 1, 0) <= 0 || poll(&room, 1, 0) <= 0) return;
  std::string line(PIPE_BUF, '\0');
  line.resize(std::max<ssize_t>(0, read(STDIN_FILENO, line.data(), line.size())));
  if (line.empty() || !write_all(typed_.get(), line)) typed_ = File();
}

File fetch_input(const Environment& environment) {
  if (!environment.contains(input_variable)) return File();
  const File connection = local_socket(environment, connect);
  DescriptorMessage message;
  int input = -1;
  if (is_from_this_user(connection) &&
      recvmsg(connection.get(), &message.header, MSG_CMSG_CLOEXEC) > 0) {
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
      std::memcpy(&input, CMSG_DATA(rights), sizeof input);
    }
  }
  return File(input);
}

}  // namespace accel::detail
