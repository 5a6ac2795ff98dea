// What the real TensorBoard and a real MLflow server make of a run that is resumed and then
// evaluated.
#include "base/process.hpp"
#include "tracking/tracked_job.hpp"

namespace accel::tests {
namespace {

class Viewers : public TrackedJobTest {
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

  // viewers.py knows these values.
  void train_and_evaluate(LoggerType tracker) {
    log_with = {tracker};
    project = "a b&c'";
    config = {{"lr", 0.25}, {"note", "größer"}, {"on", true}};
    const LogValues odd_ones{{"lost", std::nan("")},
                             {"huge", std::numeric_limits<double>::infinity()},
                             {"../up", 1},
                             {"°C", 2}};
    train(*job({}), 1, 8);
    {
      const auto resumed = job({});
      resumed->load_state(at_step_5());
      resumed->log(odd_ones);
      train(*resumed, 6, 10, 100);
      resumed->log({{"accuracy (%)", 90},
                    {"sample", "größer <b>"},
                    {"picture", Image{at::arange(24, at::kByte).view({3, 2, 4})}},
                    {"weights", Histogram{at::arange(100)}}});
    }
    const auto evaluation = job({});
    evaluation->load_state(at_step_5());
    evaluation->log(odd_ones);
    evaluation->log({{"accuracy (%)", 50}});
  }

  std::filesystem::path programs;
  std::string port = std::to_string(testing::free_port());
  std::string url = "http://127.0.0.1:" + port;

 private:
  pid_t server_ = 0;
};

TEST_F(Viewers, TensorBoardShowsEveryKindOfValueAndOneUnbrokenCurve) {
  train_and_evaluate(LoggerType::TENSORBOARD);
  serve({"tensorboard", "--logdir", "logs"});
  EXPECT_TRUE(script_passes("tensorboard"));
}

#if ACCEL_HAS_CURL
TEST_F(Viewers, MlflowShowsEveryKindOfValueAndEachStepOnce) {
  serve({"mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///runs.db"});
  ASSERT_TRUE(script_passes("mlflow_is_up"));
  setenv("MLFLOW_TAGS", R"({"team": "vision"})", 1);
  // The first request sets up the database, which is slow on a busy machine.
  setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2", 1);
  EXPECT_EQ(errors_of([&] { train_and_evaluate(LoggerType::MLFLOW); }).find("MLflow rejects"),
            std::string::npos);
  EXPECT_TRUE(script_passes("mlflow"));
}
#endif

}  // namespace
}  // namespace accel::tests
