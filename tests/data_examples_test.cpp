// The examples of the data path end with the weights of one process, however they are run.
#include <csignal>

#include "../examples/bucketed_lines.hpp"
#include "support/command.hpp"

namespace accel::tests {
namespace {

class DataExample : public CommandTest {
 protected:
  // Trains in float64, with the folder `output` as the project's.
  [[nodiscard]] Words job(int ranks, const std::string& output, const std::string& epochs = "2",
                          const Words& launch_flags = {}) const {
    Words words{command_path(), "launch", "--cpu", "--num_processes", std::to_string(ranks)};
    const Words flags{"--float64", "1",    "--save_every", "4",
                      "--epochs",  epochs, "--output",     output};
    for (const Words& part : {launch_flags, program, flags})
      words.insert(words.end(), part.begin(), part.end());
    return words;
  }

  // Sends a signal to the last of 2 ranks once `checkpoint` exists. The ranks print to a full pipe,
  // so until then the job cannot get past the end of its epoch.
  testing::RunResult signalled(const std::string& output, int checkpoint, int signal) {
    write("rank.sh", R"(echo $$ > id$RANK; exec "$@" > pipe)");
    const std::string script = fmt::format(R"(
      rm -f pipe; mkfifo pipe; exec 3<> pipe
      dd if=/dev/zero of=pipe bs=4096 oflag=nonblock 2> /dev/null
      "$@" & job=$!
      until [ -e {0}/checkpoints/checkpoint_{1} ]; do kill -0 $job || exit 1; sleep 0.02; done
      kill -{2} $(cat id1)
      [ {2} = {3} ] || head -c 4096 <&3 > /dev/null
      wait $job)",
                                           output, checkpoint, signal, SIGKILL);
    Words words = job(2, output, "2", {"sh", "rank.sh"});
    words.insert(words.begin(), {"bash", "-c", script, "bash"});
    return run(words);
  }

  // All values in the exported safetensors file.
  [[nodiscard]] at::Tensor weights_in(const std::string& output) const {
    std::string file = read_file(temp_dir() / output / "model/model.safetensors");
    const auto header = at::from_blob(file.data(), {1}, at::kLong).item<int64_t>();
    file.erase(0, 8 + header);
    return at::from_blob(file.data(), {std::ssize(file) / 8}, at::kDouble).clone();
  }

  // Rounding gives about 1e-15. To weigh ranks by lines in place of tokens gives about 1e-3.
  testing::RunResult expect_weights_of_one_process(const Words& words) {
    auto result = run(words);
    EXPECT_TRUE(succeeded(result));
    if (result.exit_code != 0) return result;
    const std::string& output = words.back();
    EXPECT_TRUE(close(weights_in(output), weights_in("alone"), 1e-10)) << output;
    fmt::print("{}: largest difference {:.1e}\n", output,
               (weights_in(output) - weights_in("alone")).abs().max().item<double>());
    return result;
  }

  // For epochs of 9 steps. `output` is what one process prints.
  void expect_the_same_however_it_runs(const std::string& output) {
    EXPECT_EQ(expect_weights_of_one_process(job(2, "two")).output, output);
    EXPECT_EQ(expect_weights_of_one_process(job(3, "three")).output, output);
    const Words sharded = job(3, "sharded", "2", {"--sharding_strategy=FULL_SHARD"});
    EXPECT_EQ(expect_weights_of_one_process(sharded).output, output);

    // Checkpoints 0 to 4 follow steps 4, 8, 9, 12 and 16.
    ASSERT_TRUE(succeeded(run(job(1, "killed", "1"))));
    ASSERT_EQ(signalled("killed", 4, SIGKILL).exit_code, 128 + SIGKILL);
    const auto resumed =
        expect_weights_of_one_process(job(3, "killed", "2", {"--sharding_strategy=FULL_SHARD"}));
    EXPECT_TRUE(contains(resumed.errors, {"resumed after step 16"}));
    EXPECT_EQ(resumed.output, output.substr(output.find("epoch 2")));
  }

  Words program;
};

using ContrastiveExample = DataExample;

TEST_F(ContrastiveExample, EndsWithTheSameWeightsOnAnyRanksShardedAndAcrossAKill) {
  // The ninth batch has 2 pairs, so one of 3 ranks gets none.
  program = {CONTRASTIVE_EXAMPLE, "--pairs", "386"};
  const auto alone = run(job(1, "alone"));
  ASSERT_TRUE(succeeded(alone));
  expect_the_same_however_it_runs(alone.output);
}

TEST_F(ContrastiveExample, FindsNineInTenCaptionsWithItsDefaults) {
  const auto result = run({CONTRASTIVE_EXAMPLE});
  ASSERT_TRUE(contains(result.output, {"epoch 5: ", " of 500 images"})) << result.errors;
  EXPECT_GE(std::stoi(result.output.substr(result.output.find("epoch 5: ") + 9)), 450);
}

class TextStreamExample : public DataExample {
 protected:
  // A pool of 8 batches and then a batch of 2 lines, so one of 3 ranks gets none.
  TextStreamExample() {
    std::array<std::string, 3> files;
    for (size_t number = 0; number < 98; ++number) {
      lines.push_back(std::to_string(number) + std::string(number * 7 % 23, "abc"[number % 3]));
      files.at(number % 3) += lines.back() + (number % 3 == 0 ? "\r\n \r\n" : "\n");
      tokens += lines.back().size() + 1;
    }
    create_directories(temp_dir() / "text/more");
    write("text/windows.txt", "\xEF\xBB\xBF" + files[0]);
    write("text/more/unix.txt", "\n" + files[1]);
    write("text/no final newline.txt", files[2].substr(0, files[2].size() - 1));
    write("text/empty.txt", "");
    write("text/.hidden", "not a sample");
    program = {TEXT_STREAM_EXAMPLE, "--data", "text"};
  }

  [[nodiscard]] example::BucketedLines open_stream(example::BucketSizes sizes,
                                                   uint64_t seed) const {
    example::BucketedLines stream(example::list_files(temp_dir() / "text"), sizes);
    stream.reset({.seed = seed});
    return stream;
  }

  static Words rest_of(example::BucketedLines stream) {
    Words rest;
    while (const auto line = stream.next()) rest.push_back(*line);
    return rest;
  }

  Words lines;
  size_t tokens = 0;
};

TEST_F(TextStreamExample, EndsWithTheSameWeightsOnAnyRanksShardedAndAcrossAKillOrAStop) {
  const auto alone = run(job(1, "alone"));
  ASSERT_TRUE(succeeded(alone));
  std::vector<double> losses;
  for (const int epoch : {1, 2}) {
    const auto start = fmt::format("epoch {}: 98 lines, {} tokens, loss ", epoch, tokens);
    ASSERT_TRUE(contains(alone.output, {start}));
    losses.push_back(std::stod(alone.output.substr(alone.output.find(start) + start.size())));
  }
  EXPECT_LT(losses[1], losses[0] - 0.3);
  expect_the_same_however_it_runs(alone.output);

  const auto stopped = signalled("stopped", 0, SIGTERM);
  ASSERT_TRUE(succeeded(stopped));
  EXPECT_TRUE(contains(stopped.errors, {"stopped after step"}));
  EXPECT_TRUE(contains(expect_weights_of_one_process(job(1, "stopped")).errors, {"resumed"}));
}

TEST_F(TextStreamExample, YieldsEachLineOnceInShuffledGroupsOfLikeLength) {
  write("text/long.txt", std::string(65, 'x'));
  lines.insert(lines.end(), {std::string(30, 'x'), std::string(30, 'x'), std::string(5, 'x')});
  const example::BucketSizes sizes{.longest_line = 30, .batch = 12, .pool = 10};
  const Words read = rest_of(open_stream(sizes, 1));
  ASSERT_TRUE(std::ranges::is_permutation(read, lines));
  EXPECT_NE(read, rest_of(open_stream(sizes, 2)));
  const auto length = [](const std::string& line) { return line.size(); };
  EXPECT_FALSE(std::ranges::is_sorted(read, {}, length));
  for (size_t start = 0; start + 12 <= read.size(); start += 12) {
    const auto [shortest, longest] = std::ranges::minmax(std::span(&read[start], 12), {}, length);
    EXPECT_LE(longest.size(), shortest.size() + 4);
  }
}

TEST_F(TextStreamExample, GoesOnFromItsStateAtEveryLine) {
  for (const size_t batch : {1, 4, 5}) {
    const example::BucketSizes sizes{.longest_line = 10, .batch = batch, .pool = 2};
    Words rest = rest_of(open_stream(sizes, 1));
    for (auto stream = open_stream(sizes, 1);; rest.erase(rest.begin())) {
      auto resumed = open_stream(sizes, 1);
      resumed.load_state_dict(stream.state_dict());
      ASSERT_EQ(rest_of(std::move(resumed)), rest);
      if (!stream.next()) break;
    }
  }
}

TEST_F(TextStreamExample, NamesFilesThatItCannotUse) {
  const auto errors_for = [&](const std::string& data) {
    const auto result = run({TEXT_STREAM_EXAMPLE, "--data", data});
    EXPECT_EQ(result.exit_code, 1);
    return result.errors;
  };
  EXPECT_TRUE(contains(errors_for("missing"), {"no file or folder missing"}));
  EXPECT_TRUE(contains(errors_for("text/empty.txt"), {"text/empty.txt holds no text"}));
  write("text/utf16.txt", std::string_view("\xFF\xFEh\0i\0", 6));
  EXPECT_TRUE(contains(errors_for("text"), {"text/utf16.txt is not UTF-8"}));
}

}  // namespace
}  // namespace accel::tests
