#include "config/reading/text_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/process.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {

std::string read_small_file(const std::filesystem::path& path) {
  constexpr size_t most_file_bytes = size_t{1} << 20;
  const std::string name = printable(path.string());
  const File file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.get() < 0) fail("cannot read {}: {}", name, std::strerror(errno));
  std::string bytes(most_file_bytes + 1, '\0');
  for (size_t size = 0; size < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), &bytes[size], bytes.size() - size));
    if (count < 0) fail("cannot read {}: {}", name, std::strerror(errno));
    if (count == 0) return bytes.substr(0, size);
    size += count;
  }
  fail("{} is larger than 1 MiB, which no config needs", name);
}

std::string normalize_text(std::string_view bytes, std::string_view file_name) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  while (bytes.starts_with(byte_order_mark)) bytes.remove_prefix(byte_order_mark.size());
  std::string text;
  char previous = 0;
  for (const char letter : bytes) {
    if (std::exchange(previous, letter) == '\r' && letter == '\n') continue;
    text += letter == '\r' ? '\n' : letter;
    if (static_cast<unsigned char>(letter) >= ' ' || letter == '\t' || text.back() == '\n')
      continue;
    fail(
        "{}:{}: found the control character {}, so this is not a text file in UTF-8. Save it as "
        "one.",
        file_name, std::ranges::count(text, '\n') + 1, printable({&letter, 1}));
  }
  return text;
}

void write_text_file(const std::filesystem::path& path, std::string_view text) {
  const auto target = weakly_canonical(absolute(path));  // A link stays a link.
  std::error_code ignored;
  create_directories(target.parent_path(), ignored);
  const std::string draft = fmt::format("{}.{}.tmp", target.string(), getpid());
  const File file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (const auto earlier = status(target, ignored); file.get() >= 0 && is_regular_file(earlier))
    permissions(draft, earlier.permissions(), ignored);
  if (file.get() >= 0 && write_all(file.get(), text) && fsync(file.get()) == 0 &&
      std::rename(draft.c_str(), target.c_str()) == 0) {
    return;
  }
  const int error = errno;
  if (file.get() >= 0) unlink(draft.c_str());
  fail("cannot write {}: {}", printable(path.string()), std::strerror(error));
}

}  // namespace accel::detail
