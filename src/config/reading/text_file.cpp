#include "config/reading/text_file.hpp"

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/process.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace accel::detail {
namespace {

constexpr size_t most_file_bytes = size_t{1} << 20;

std::string read_bytes(const std::filesystem::path& path, const std::string& name) {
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

// Without a byte-order mark, the zero half of the first ASCII character tells.
const char* utf16_encoding(std::string_view bytes) {
  if (bytes.size() < 2) return nullptr;
  if (bytes.starts_with("\xff\xfe") || bytes[1] == '\0') return "UTF-16LE";
  if (bytes.starts_with("\xfe\xff") || bytes[0] == '\0') return "UTF-16BE";
  return nullptr;
}

std::string to_utf8(std::string bytes, const char* encoding, const std::string& name) {
  std::string text(2 * bytes.size(), '\0');
  char* source = bytes.data();
  char* target = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &source, &unread, &target, &room);
    iconv_close(converter);
  }
  if (unread > 0) fail("cannot read {} as UTF-16. Save it as UTF-8.", name);
  return text.substr(0, text.size() - room);
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  const std::string name = printable(path.string());
  std::string bytes = read_bytes(path, name);
  if (const char* encoding = utf16_encoding(bytes)) bytes = to_utf8(bytes, encoding, name);
  std::string_view rest = bytes;
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  while (rest.starts_with(byte_order_mark)) rest.remove_prefix(byte_order_mark.size());
  if (rest.ends_with('\x1a')) rest.remove_suffix(1);  // DOS's end of file.

  std::string text;
  int line = 1;
  char previous = 0;
  for (const char letter : rest) {
    if (std::exchange(previous, letter) == '\r' && letter == '\n') continue;
    text += letter == '\r' ? '\n' : letter;
    if (text.back() == '\n') {
      ++line;
    } else if (static_cast<unsigned char>(letter) < ' ' && letter != '\t') {
      fail("{}:{}: found the control character {}, so this is not a text file", name, line,
           printable({&letter, 1}));
    }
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
