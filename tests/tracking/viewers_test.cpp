// What the real TensorBoard and a real MLflow server make of a run that is resumed.
#include <sys/wait.h>

#include "base/process.hpp"
#include "support/checks.hpp"

namespace accel::tests {
namespace {

class Viewers : public FileTest {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("ACCEL_VIEWERS");
    if (folder != nullptr) programs = std::filesystem::path(folder) / "bin";
    if (folder == nullptr || !exists(programs / "mlflow")) {
      GTEST_SKIP() << "needs TensorBoard and MLflow, which ./dev test installs";
    }
    setenv("no_proxy", "*", 1);
    setenv("MLFLOW_DISABLE_TELEMETRY", "true", 1);
    setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false", 1);
    setenv("MLFLOW_TRACKING_URI", url.c_str(), 1);
  }

  void TearDown() override {
    if (server_ == 0) return;
    kill(-server_, SIGKILL);
    waitpid(server_, nullptr, 0);
  }

  void serve(std::vector<std::string> words) {
    words[0] = programs / words[0];
    words.insert(words.end(), {"--host", "127.0.0.1", "--port", port});
    server_ = detail::spawn({.words = words,
                             .environment = detail::read_environment(),
                             .directory = temp_dir(),
                             .own_session = true});
  }

  [[nodiscard]] AssertionResult script_passes(const std::string& check) const {
    return succeeded(
        testing::run({programs / "python", PROJECT_FOLDER "/tests/tracking/viewers.py", check, url},
                     {.directory = temp_dir()}));
  }

  // The first attempt saves at step 5 and gets to 8. viewers.py knows these values.
  void train(LoggerType tracker, int attempt, const std::function<void()>& before_end = [] {}) {
    Accelerator accelerator({.project_dir = temp_dir(), .log_with = std::vector{tracker}});
    accelerator.init_trackers("a b&c'", {{"lr", 0.25}, {"note", "größer"}, {"attempt", attempt}});
    const bool resumes = accelerator.resume();
    for (int step = resumes ? 6 : 1; step <= (resumes ? 10 : 8); ++step) {
      accelerator.log({{"train/loss", (100 * attempt) + step}}, step);
      if (step == 5) accelerator.save_state();
    }
    if (resumes) {
      accelerator.log({{"accuracy (%)", 90},
                       {"lost", std::nan("")},
                       {"../refused", 1},
                       {"sample", "größer <b>"},
                       {"picture", Image{at::arange(24, at::kByte).view({3, 2, 4})}},
                       {"weights", Histogram{at::arange(100)}}},
                      10);
    }
    before_end();
  }

  std::filesystem::path programs;
  std::string port = std::to_string(testing::free_port());
  std::string url = "http://127.0.0.1:" + port;

 private:
  pid_t server_ = 0;
};

TEST_F(Viewers, TensorBoardShowsEveryKindOfValueAndOneUnbrokenCurve) {
  train(LoggerType::TENSORBOARD, 0);
  train(LoggerType::TENSORBOARD, 1);
  serve({"tensorboard", "--logdir", "logs"});
  EXPECT_TRUE(script_passes("tensorboard"));
}

#if ACCEL_HAS_CURL
TEST_F(Viewers, MlflowGetsWhatWasLoggedBeforeItStartedAndContinuesTheRun) {
  const auto errors = errors_of([&] {
    train(LoggerType::MLFLOW, 0, [&] {
      serve({"mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///runs.db"});
      EXPECT_TRUE(script_passes("mlflow_catches_up"));
    });
    train(LoggerType::MLFLOW, 1);
  });
  EXPECT_TRUE(contains(errors, {"will try again", "has caught up", "rejects params attempt",
                                "rejects metrics ../refused"}));
  EXPECT_FALSE(contains(errors, {"could not"})) << errors;
  EXPECT_TRUE(script_passes("mlflow"));
}
#endif

}  // namespace
}  // namespace accel::tests
