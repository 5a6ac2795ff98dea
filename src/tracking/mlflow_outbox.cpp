#include "tracking/mlflow_outbox.hpp"

#include <random>
#include <sstream>

#include "tracking/values.hpp"

namespace accel::detail {
namespace {

constexpr std::string_view outbox_prefix = "mlflow_unsent.";

// About a megabyte of whole lines, or one longer line. A kill can leave the last line cut short.
std::string outbox_lines_at(const LogFile& file, int64_t offset) {
  const int64_t rest = file.size() - offset;
  for (int64_t count = int64_t{1} << 20;; count *= 2) {
    std::string bytes = file.read(offset, std::min(count, rest));
    if (count >= rest) return bytes;
    if (const size_t end = bytes.rfind('\n'); end != std::string::npos)
      return bytes.substr(0, end + 1);
  }
}

}  // namespace

MlflowOutbox::MlflowOutbox(const Path& folder, nlohmann::json header)
    : path_(folder / fmt::format("{}{:.6f}_{:08x}.jsonl", outbox_prefix, seconds_since_1970(),
                                 std::random_device()())),
      header_(std::move(header)) {}

MlflowOutbox::MlflowOutbox(std::unique_ptr<LogFile> file, nlohmann::json header,
                           int64_t header_bytes)
    : path_(file->path()),
      header_(std::move(header)),
      was_left_behind_(true),
      file_(std::move(file)),
      header_bytes_(header_bytes),
      taken_until_(header_bytes),
      is_closed_(true) {}

std::vector<Path> MlflowOutbox::files_in(const Path& folder) {
  std::vector<Path> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with(outbox_prefix)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::shared_ptr<MlflowOutbox> MlflowOutbox::left_behind(const Path& path) {
  auto file = LogFile::if_free(path);
  if (!file) return nullptr;
  const std::string lines = outbox_lines_at(*file, 0);
  const std::string first = lines.substr(0, lines.find('\n') + 1);
  auto header = nlohmann::json::parse(first, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object() || header["version"] != version) return nullptr;
  return std::shared_ptr<MlflowOutbox>(
      new MlflowOutbox(std::move(file), std::move(header), std::ssize(first)));
}

void MlflowOutbox::add(const nlohmann::json& entry) {
  const std::scoped_lock lock(mutex_);
  unwritten_.add(entry.dump() + '\n');
  if (unwritten_.is_large()) save();
}

std::string MlflowOutbox::save() {
  const std::scoped_lock lock(mutex_);
  try {
    if (!file_) file_ = std::make_unique<LogFile>(path_);
    if (header_bytes_ == 0) {
      file_->append(header_.dump() + '\n');
      taken_until_ = header_bytes_ = file_->size();
    }
    unwritten_.append_to(*file_);
    return {};
  } catch (const Error& error) {
    return std::string(without_label(error.what()));
  }
}

void MlflowOutbox::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
}

std::vector<nlohmann::json> MlflowOutbox::take() {
  std::istringstream lines;
  {
    const std::scoped_lock lock(mutex_);
    if (taken_until_ > header_bytes_ && taken_until_ == file_->size()) {
      file_->truncate(header_bytes_);
      taken_until_ = header_bytes_;
    }
    if (!unwritten_.empty()) save();
    const std::string stored = file_ ? outbox_lines_at(*file_, taken_until_) : std::string();
    taken_until_ += std::ssize(stored);
    lines.str(stored.empty() ? unwritten_.take() : stored);
  }
  std::vector<nlohmann::json> entries;
  for (std::string line; std::getline(lines, line);)
    entries.push_back(nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false));
  return entries;
}

bool MlflowOutbox::remove_if_done() {
  const std::scoped_lock lock(mutex_);
  if (!is_closed_ || !unwritten_.empty() || (file_ && taken_until_ < file_->size())) return false;
  std::error_code ignored;
  std::filesystem::remove(path_, ignored);
  return true;
}

}  // namespace accel::detail
