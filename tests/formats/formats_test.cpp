// The readers, on files that accel would not write.
#include <sys/stat.h>

#include <random>

#include "checkpoint/state/values.hpp"
#include "checkpoint/storage/manifest.hpp"
#include "checkpoint/storage/weight_files.hpp"
#include "formats/pickle.hpp"
#include "formats/safetensors.hpp"
#include "formats/torch_file.hpp"
#include "formats/zip.hpp"
#include "support/trainer.hpp"
#include "torch_internals/tensors.hpp"

namespace accel::tests {
namespace {

using namespace std::string_literals;
using detail::Datum;
using detail::Sink;

class Formats : public FileTest {
 protected:
  std::shared_ptr<const detail::InputFile> file_of(
      const std::string& name, const std::function<void(const Sink&)>& produce) {
    std::string bytes;
    produce([&](std::string_view more) { bytes += more; });
    return std::make_shared<detail::InputFile>(write(name, bytes));
  }

  Datum read_pickled(const std::string& pickle, const std::string& storage = {}) {
    return detail::read_torch_file(file_of("file.bin", [&](const Sink& sink) {
      detail::ZipWriter zip(sink);
      zip.add("any/data.pkl", pickle);
      zip.add("any/data/0", storage);
      zip.finish();
    }));
  }

  AssertionResult is_unreadable(const std::string& name, Fragments fragments) {
    return refuses([&] { detail::read_weights(detail::FolderView(temp_dir()), name); }, fragments);
  }

  detail::Snapshot snapshot;
};

TEST_F(Formats, APickleRunsNothingAndCannotExhaustTheReader) {
  const Path marker = temp_dir() / "ran";
  const std::string command = "touch " + marker.string();
  const Datum call =
      read_pickled("cos\nsystem\nU"s + static_cast<char>(command.size()) + command + "\x85R.");
  EXPECT_EQ(call.describe(), "the Python object os.system");
  EXPECT_FALSE(exists(marker));

  std::string doubling = "]q\0"s;
  for (int level = 0; level < 60; ++level) doubling += "h\0h\0\x86q\0"s;
  for (const auto& [pickle, reason] : std::map<std::string, std::string>{
           {doubling + ".", "too many values"},
           {"]q\0h\0a."s, "nested too deeply"},
           {"N" + std::string(1 << 20, '\x85') + ".", "nested too deeply"},
           {"X\xff\xff\xff\xff", "cut short"},
           {"(a.", "empty stack"}}) {
    EXPECT_TRUE(refuses([this, &bytes = pickle] { read_pickled(bytes); }, {"file.bin", reason}));
  }
}

TEST_F(Formats, ATensorMustLieWithinItsStorage) {
  std::vector<const detail::TensorBytes*> storages;
  const std::string pickle = detail::pickle(snapshot.hold(torch::ones({3})), storages);
  EXPECT_EQ(read_pickled(pickle, std::string(12, '\0')).tensor()->describe(), "float32[3]");
  EXPECT_TRUE(
      refuses([&] { read_pickled(pickle, std::string(11, '\0')); }, {"outside its storage"}));
}

TEST_F(Formats, AnIndexCannotLeaveItsFolder) {
  file_of("inner/w.safetensors", [&](const Sink& sink) {
    detail::write_safetensors({{"w", snapshot.hold(torch::ones({1}))}}, sink);
  });
  const auto write_index = [&](const std::string& file) {
    write("i.json", fmt::format(R"({{"weight_map": {{"w": "{}"}}}})", file));
  };
  for (const std::string& file :
       {"inner/../inner/w.safetensors"s, (temp_dir() / "inner/w.safetensors").string(),
        "inner/w.safetensors\\u0000"s}) {
    write_index(file);
    EXPECT_TRUE(is_unreadable("i.json", {"i.json", "outside its folder"}));
  }
  for (const char* file : {"inner/w.safetensors", "./inner/.//w.safetensors"}) {
    write_index(file);
    EXPECT_EQ(detail::read_weights(detail::FolderView(temp_dir()), "i.json").size(), 1);
  }
  ASSERT_EQ(mkfifo((temp_dir() / "pipe").c_str(), 0600), 0);
  write_index("pipe");
  EXPECT_TRUE(is_unreadable("i.json", {"not a regular file"}));
}

TEST_F(Formats, AnOversizedHeaderIsRefusedBeforeItIsRead) {
  resize_file(Path(write("huge.safetensors", "\0\0\0\0\x08\0\0\0{"s)), int64_t{1} << 36);
  EXPECT_TRUE(is_unreadable("huge.safetensors", {"announces a header of 34359738368 bytes"}));
  write("page.bin", "<html>Not found</html>");
  EXPECT_TRUE(is_unreadable("page.bin", {"page.bin", "not a file from Python's torch.save"}));
}

TEST_F(Formats, AGitLfsPointerIsNamedAsOne) {
  for (const char* name : {"model.bin", "model.safetensors", "model.safetensors.index.json"}) {
    write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 548105171\n");
    EXPECT_TRUE(is_unreadable(name, {name, "Git LFS pointer", "git lfs pull"}));
  }
}

TEST_F(Formats, ASmallPickleCannotAskForMuchMemory) {
  constexpr size_t many = detail::file_limits::pickle_values + 1;
  const std::string long_text = "X\0\0\x10\0"s + std::string(1 << 20, 'x');
  for (const auto& [pickle, reason] : std::vector<std::pair<std::string, std::string>>{
           {"](" + std::string(many, 'N') + "e.", "too many values"},
           {"](N" + std::string(many, '2') + "e.", "too many values"},
           {std::string(many, '(') + "N.", "too many values"},
           {"Nr\xff\xff\xff\xff.", "too many values"},
           {"]q\0(h\0"s + std::string(1 << 20, '2') + "e.", "too many values"},
           {"](" + long_text + std::string(200, '2') + "e.", "too much text"}}) {
    EXPECT_TRUE(refuses([this, &bytes = pickle] { read_pickled(bytes); }, {reason, "limit"}));
  }

  Datum inner = Datum::dict();
  for (int index = 0; index < 200; ++index) inner.add(index, snapshot.hold(torch::ones({1})));
  file_of("names.bin", [&](const Sink& sink) {
    const Datum model = Datum::dict({{std::string(1 << 20, 'x'), inner}, {"y", inner}});
    detail::write_torch_file(Datum::dict({{"model", model}}), sink);
  });
  EXPECT_TRUE(is_unreadable("names.bin", {"names take more than the limit"}));
}

TEST_F(Formats, AHeaderOrIndexWithTooManyEntriesIsRefusedBeforeItIsParsed) {
  std::string header = "{";
  for (int64_t entry = 0; entry < detail::file_limits::listing_json.values / 2; ++entry)
    header += R"("":[0],)";
  write("many.safetensors", detail::little_endian(uint64_t{header.size()}) + header);
  write("many.json", header);
  for (const char* name : {"many.safetensors", "many.json"})
    EXPECT_TRUE(is_unreadable(name, {name, "too many values", "limit"}));
}

TEST_F(Formats, WhatCouldNotBeReadIsNotWritten) {
  const auto round_trip = [&](const Datum& datum, int64_t most_values) {
    const auto file = file_of(
        "file.bin", [&](const Sink& sink) { detail::write_torch_file(datum, sink, most_values); });
    return detail::read_torch_file(file, most_values);
  };
  const Datum list = Datum::list(std::vector<Datum>(99, true));
  EXPECT_EQ(round_trip(list, 100).items().size(), 99);
  EXPECT_TRUE(refuses([&] { round_trip(list, 99); }, {"cannot store", "too many values"}));
  Datum nested;
  for (int level = 0; level < detail::file_limits::pickle_depth; ++level)
    nested = Datum::tuple({nested});
  EXPECT_EQ(round_trip(nested, 100).items().size(), 1);
  EXPECT_TRUE(refuses([&] { round_trip(Datum::tuple({nested}), 100); },
                      {"cannot store", "nested too deeply"}));
}

TEST_F(Formats, AFileOfAnIndexThatIsReplacedMeanwhileIsNotRead) {
  const auto save = [&](int64_t elements) {
    file_of("w.safetensors", [&](const Sink& sink) {
      detail::write_safetensors({{"w", snapshot.hold(torch::ones({elements}))}}, sink);
    });
  };
  save(1);
  write("i.json", R"({"weight_map": {"w": "w.safetensors"}})");
  const auto tensors = detail::read_weights(detail::FolderView(temp_dir()), "i.json");
  save(2);
  EXPECT_TRUE(refuses([&] { detail::read_tensor(*tensors.at("w")); }, {"was replaced"}));
}

TEST_F(Formats, AnyRangeInAnyOrderCanBeReadFromAnyParts) {
  std::mt19937 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  const auto in_random_order = [&](const at::Tensor& tensor) {
    Numbers order = count_to(tensor.dim());
    std::ranges::shuffle(order, random);
    return at::empty_permuted(tensor.sizes(), order, tensor.options()).copy_(tensor);
  };
  for (int round = 0; round < 300; ++round) {
    Numbers shape(below(5));
    for (int64_t& size : shape) size = 1 + below(4);
    const auto whole = in_random_order(at::randint(1000, shape, at::kShort));
    const auto held = snapshot.hold(whole);
    std::vector<std::shared_ptr<const detail::InputFile>> files;
    for (const int64_t holders : {1 + below(5), below(3)}) {  // Two disks' parts overlap.
      for (int64_t holder = 0; holder < holders; ++holder) {
        auto part = snapshot.share_of(*held, holders, holder);
        part.names = {"w"};
        files.push_back(file_of(std::to_string(files.size()),
                                [&](const Sink& sink) { detail::write_parts({&part, 1}, sink); }));
      }
    }
    const auto wanted = in_random_order(whole);
    const int64_t parts = 1 + below(4);
    const auto range = detail::even_part(whole.numel(), parts, below(parts));
    const auto read = at::empty({range.size()}, at::kShort);
    detail::read_into(read, *detail::read_parts(files).at("w"), range, wanted.strides().vec());
    ASSERT_TRUE(read.equal(detail::flat_memory(wanted, range))) << "round " << round;
  }
}

TEST_F(Formats, ASplitKeepsTheOrderAndFillsEachFileUpToTheLimit) {
  std::mt19937 random(2);
  for (int round = 0; round < 1000; ++round) {
    Numbers bytes(random() % 12);
    for (int64_t& size : bytes) size = 1 + static_cast<int64_t>(random() % 14);
    size_t begin = 0;
    for (const size_t end : detail::plan_split(bytes, 10)) {
      const auto file = std::span(bytes).subspan(begin, end - begin);
      const int64_t filled = std::accumulate(file.begin(), file.end(), int64_t{0});
      ASSERT_TRUE(filled <= 10 || file.size() == 1);
      ASSERT_TRUE(end == bytes.size() || (filled > 0 && filled + bytes[end] > 10));
      begin = end;
    }
    ASSERT_EQ(begin, bytes.size());
  }
}

TEST_F(Formats, OnlyNumberedFilesCountAsAnEarlierExport) {
  const auto counts = [](const std::string& name) {
    return detail::is_weight_file(name, detail::Serialization::Safetensors);
  };
  for (const char* name :
       {"model.safetensors", "model.safetensors.index.json", "model-00001-of-100000.safetensors"})
    EXPECT_TRUE(counts(name)) << name;
  for (const char* name :
       {"", "model-1-of-2.safetensors", "model-00001-of-00002.bin",
        "model-00001-to-00002.safetensors", "my_model-00001-of-00002.safetensors"})
    EXPECT_FALSE(counts(name)) << name;
}

TEST_F(Formats, AFoldersOnlyVariantIsChosen) {
  const detail::FolderView folder(temp_dir());
  for (const char* name : {"model..bin", "model.a.b.bin", "other.fp16.bin", "model.fp-16.bin"})
    write(name, "");
  EXPECT_TRUE(refuses([&] { detail::choose_weights(folder); }, {"has neither"}));
  for (const char* name : {"model.fp16.safetensors", "pytorch_model.bin.non_ema.index.json",
                           "diffusion_pytorch_model.safetensors.index.fp16.json"}) {
    write(name, "");
    EXPECT_EQ(detail::choose_weights(folder), name);
    remove(temp_dir() / name);
  }
}

TEST_F(Formats, AFilesChecksumsDoNotDependOnHowItWasWritten) {
  const std::string bytes(detail::block_bytes + 9, 'x');
  detail::ListedFile listed{.name = "a"};
  listed.append(std::string_view(bytes).substr(0, 5));
  listed.append(std::string_view(bytes).substr(5));
  write("a", bytes);
  EXPECT_EQ(detail::list_file(temp_dir(), "a").checksums, listed.checksums);
  EXPECT_EQ(listed.checksums.back(), detail::checksum("xxxxxxxxx"));
  EXPECT_EQ(detail::checksum("123456789"), 0xcbf43926);
}

}  // namespace
}  // namespace accel::tests
