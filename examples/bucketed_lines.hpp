// A stream over the lines of text files, in an order that puts lines of like length in one batch.
#pragma once

#include <accel/checkpointing.hpp>
#include <accel/stream.hpp>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

namespace example {

/// `path` itself, or the files in and below that folder, except hidden ones.
inline std::vector<std::filesystem::path> list_files(const std::filesystem::path& path) {
  if (is_regular_file(path)) return {path};
  if (!is_directory(path)) throw std::runtime_error("there is no file or folder " + path.string());
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    if (!entry.path().filename().string().starts_with('.'))
      std::ranges::copy(list_files(entry.path()), std::back_inserter(files));
  }
  std::ranges::sort(files);
  return files;
}

struct BucketSizes {
  size_t longest_line = 0;  ///< In bytes. A longer line is cut into several.
  size_t batch = 0;         ///< Lines, over all ranks.
  size_t pool = 0;          ///< Batches that are read and sorted at once.
};

class BucketedLines {
 public:
  BucketedLines(std::vector<std::filesystem::path> files, BucketSizes sizes)
      : files_(std::move(files)), sizes_(sizes) {
    for (const auto& file : files_) bytes_ += static_cast<int64_t>(file_size(file));
  }

  void reset(const accel::StreamContext& context) {
    seed_ = context.seed;
    std::ranges::sort(files_);  // The order must not depend on earlier epochs.
    std::ranges::shuffle(files_, std::mt19937_64(seed_));
    go_to(0, 0, 0);
  }

  std::optional<std::string> next() {
    while (taken_ >= std::ssize(pool_)) {
      if (current_ == std::ssize(files_)) return std::nullopt;
      taken_ -= std::ssize(pool_);
      read_pool();
    }
    return pool_[taken_++];
  }

  /// The state says where the pool starts, so it is small, and a restart reads one pool again.
  [[nodiscard]] accel::StateDict state_dict() const {
    return {{"file", pool_file_}, {"offset", pool_offset_}, {"taken", taken_}, {"bytes", bytes_}};
  }

  void load_state_dict(const accel::StateDict& state) {
    if (state.at("bytes").toInt() != bytes_)
      throw std::runtime_error("the text files have changed since the checkpoint was saved");
    go_to(state.at("file").toInt(), state.at("offset").toInt(), state.at("taken").toInt());
  }

 private:
  // Leaves it to `next` to read the pool that starts there.
  void go_to(int64_t file, int64_t offset, int64_t taken) {
    open(file);
    if (offset > 0) file_.seekg(offset);
    pool_.clear();
    pool_file_ = file;
    pool_offset_ = offset;
    taken_ = taken;
  }

  void open(int64_t index) {
    current_ = index;
    file_ = std::ifstream();
    if (index == std::ssize(files_)) return;
    file_.open(files_[index], std::ios::binary);
    if (!file_) throw std::runtime_error("cannot read " + files_[index].string());
    std::string start(3, ' ');
    file_.rdbuf()->sgetn(start.data(), 3);
    if (start != "\xEF\xBB\xBF") file_.seekg(0);  // A byte order mark is not text.
  }

  // Empty for a blank line, and at the file's end.
  std::string read_line() {
    std::string line;
    for (char byte = 0; line.size() < sizes_.longest_line && file_.get(byte); line += byte) {
      if (byte == '\n' || byte == '\r') break;
      if (byte == 0) throw std::runtime_error(files_[current_].string() + " is not UTF-8 text");
    }
    if (file_.bad()) throw std::runtime_error("cannot read " + files_[current_].string());
    return line.find_first_not_of(" \t") == std::string::npos ? "" : line;
  }

  void read_pool() {
    pool_file_ = current_;
    pool_offset_ = file_.tellg();
    std::vector<std::string> lines;
    while (lines.size() < sizes_.pool * sizes_.batch && current_ < std::ssize(files_)) {
      if (std::string line = read_line(); !line.empty()) lines.push_back(std::move(line));
      if (file_.eof()) open(current_ + 1);
    }
    std::ranges::stable_sort(lines, {}, [](const std::string& line) { return line.size(); });

    // Only full groups are shuffled. A short one stays last, or batches would straddle groups.
    std::vector<size_t> starts;
    for (size_t start = 0; start + sizes_.batch <= lines.size(); start += sizes_.batch)
      starts.push_back(start);
    std::ranges::shuffle(starts, std::mt19937_64(seed_ + (pool_file_ << 40) + pool_offset_));
    pool_ = lines;
    for (size_t row = 0; row < starts.size() * sizes_.batch; ++row)
      pool_[row] = lines[starts[row / sizes_.batch] + (row % sizes_.batch)];
  }

  std::vector<std::filesystem::path> files_;
  BucketSizes sizes_;
  int64_t bytes_ = 0;
  uint64_t seed_ = 0;
  int64_t current_ = 0;
  std::ifstream file_;
  std::vector<std::string> pool_;
  int64_t pool_file_ = 0;
  int64_t pool_offset_ = 0;
  int64_t taken_ = 0;
};

}  // namespace example
