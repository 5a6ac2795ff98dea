#include "comm/shm/shared_segment.hpp"

#include <ATen/ops/from_blob.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/integers.hpp"
#include "base/report.hpp"

namespace accel::detail {
namespace {

struct Address {
  int64_t process = -1;
  int64_t file = -1;
  int64_t device = 0;
  int64_t inode = 0;
};

Address address_of(int file) {
  struct stat status{};
  if (fstat(file, &status) != 0) return {};
  return {.process = getpid(),
          .file = file,
          .device = static_cast<int64_t>(status.st_dev),
          .inode = static_cast<int64_t>(status.st_ino)};
}

File create_file(int64_t bytes) {
  // Growing a file beyond `ulimit -f` would raise SIGXFSZ.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(bytes, limit.rlim_cur))
    return File();
  File file(memfd_create("accel", MFD_CLOEXEC));
  return ftruncate(file.get(), bytes) == 0 ? std::move(file) : File();
}

File open_file(const Address& address) {
  // In another PID namespace that path is some other process's file, so look before opening it.
  const auto path = fmt::format("/proc/{}/fd/{}", address.process, address.file);
  struct stat status{};
  const bool is_same = address.file >= 0 && stat(path.c_str(), &status) == 0 &&
                       std::cmp_equal(status.st_dev, address.device) &&
                       std::cmp_equal(status.st_ino, address.inode);
  return File(is_same ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1);
}

// It is only advice, so a kernel that does not know it may refuse.
void advise(std::byte* data, Range bytes, int advice) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const Range pages{.begin = round_up(bytes.begin, page), .end = bytes.end / page * page};
  if (pages.size() > 0) madvise(data + pages.begin, pages.size(), advice);
}

}  // namespace

std::shared_ptr<SharedSegment> SharedSegment::create(Communicator& host, int64_t bytes) {
  const std::shared_ptr<SharedSegment> segment(new SharedSegment);
  segment->size_ = std::max<int64_t>(bytes, 1);
  Address address;
  if (host.rank() == 0) {
    segment->file_ = create_file(segment->size_);
    address = address_of(segment->file_.get());
  }
  host.broadcast(at::from_blob(&address, {sizeof address}, at::kByte), 0);
  if (host.rank() != 0) segment->file_ = open_file(address);
  const bool mapped = segment->map(host.rank(), host.size());
  return host.all_reduce_number(mapped ? 1 : 0, ReduceOp::Min) > 0 ? segment : nullptr;
}

bool SharedSegment::map(int64_t part, int64_t parts) {
  if (file_.get() < 0) return false;
  // Reserving the pages now turns a shortage into an error instead of a later SIGBUS. Each rank
  // reserves the part that it will use most, which puts it on that rank's NUMA node.
  const Range own = even_part(size_, parts, part, sysconf(_SC_PAGESIZE));
  while (own.size() > 0 && fallocate(file_.get(), 0, own.begin, own.size()) != 0) {
    if (errno != EINTR) return false;
  }
  void* data = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (data == MAP_FAILED) return false;
  data_ = static_cast<std::byte*>(data);
  return true;
}

SharedSegment::~SharedSegment() {
  if (data_ != nullptr) munmap(data_, size_);
}

void SharedSegment::map_pages(Range bytes) const {
  constexpr int populate_read = 22;  // MADV_POPULATE_READ, which older headers lack.
  advise(data_, bytes, populate_read);
}

void SharedSegment::unmap_pages(Range bytes) const { advise(data_, bytes, MADV_DONTNEED); }

at::Tensor SharedSegment::bytes() {
  return at::from_blob(
      data_, {size_}, [segment = shared_from_this()](void* /*data*/) {}, at::kByte);
}

void SharedSegment::make_private() noexcept {
  if (mmap(data_, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
           file_.get(), 0) == MAP_FAILED) {
    std::perror("accel: could not take a private copy of shared memory");
    std::abort();  // A failed fixed mapping may have unmapped live tensors.
  }
}

}  // namespace accel::detail
