// The MLflow tracker against mlflow_mock.py. viewers_test.cpp has the real server.
#include "base/process.hpp"
#include "base/sockets.hpp"
#include "tracking/mlflow_api.hpp"
#include "tracking/tracked_job.hpp"

namespace accel::tests {
namespace {

class Mlflow : public TrackedJobTest {
 protected:
  void SetUp() override {
    log_with = {LoggerType::MLFLOW};
    for (const auto& [name, value] : original_) {
      if (name.starts_with("MLFLOW_") || name.starts_with("SSL_") || name.ends_with("_CA_BUNDLE"))
        unsetenv(name.c_str());
    }
    set("no_proxy", "*");
    set("HOME", temp_dir());
    set("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0");
  }

  void TearDown() override {
    for (const auto& [name, value] : detail::read_environment()) unsetenv(name.c_str());
    for (const auto& [name, value] : original_) set(name, value);
    if (server_ == 0) return;
    kill(server_, SIGKILL);
    waitpid(server_, nullptr, 0);
  }

  static void set(const std::string& name, const std::string& value) {
    setenv(name.c_str(), value.c_str(), 1);
  }

  void serve(const std::string& scheme = "http") {
    server_ = detail::spawn({.words = {"python3", PROJECT_FOLDER "/tests/tracking/mlflow_mock.py",
                                       scheme == "https" ? "--tls" : "--plain"},
                             .environment = original_,
                             .directory = temp_dir()});
    ASSERT_TRUE(
        detail::poll_until([&] { return exists(temp_dir() / "port"); }, std::chrono::minutes(1)));
    address = "127.0.0.1:" + read_file(temp_dir() / "port");
    set("MLFLOW_TRACKING_URI", scheme + "://" + address);
  }

  void fail_requests(std::string_view part, int status, int count = 1000) {
    std::filesystem::rename(write("next", fmt::format("{} {} {}", part, status, count)),
                            temp_dir() / "outage");
  }
  void recover() { fail_requests("/", 500, 0); }

  [[nodiscard]] nlohmann::json state() const {
    return nlohmann::json::parse(read_file(temp_dir() / "state.json"));
  }
  [[nodiscard]] nlohmann::json run(size_t index = 0) const { return state()["runs"].at(index); }

  [[nodiscard]] Curve curve(const std::string& key, size_t index = 0) const {
    Curve points;
    const nlohmann::json found = run(index);
    for (const auto& point : found["metrics"]) {
      if (point["key"] == key) points.emplace_back(point["step"], point["value"]);
    }
    return points;
  }

  /// The names and contents of all files.
  [[nodiscard]] std::string on_disk() const {
    std::string all;
    for (const auto& file : std::filesystem::recursive_directory_iterator(temp_dir() / "logs")) {
      if (file.is_regular_file()) all += file.path().string() + '\n' + read_file(file);
    }
    return all;
  }

  std::string address;

 private:
  detail::Environment original_ = detail::read_environment();
  pid_t server_ = 0;
};

TEST_F(Mlflow, ErrorsAtTheEndAreRetried) {
  serve();
  fail_requests("log-batch", 503, 3);
  train(*job(), 1, 8);
  EXPECT_EQ(curve("loss"), rising_curve(1, 8));
  EXPECT_EQ(run()["info"]["status"], "FINISHED");
  EXPECT_EQ(on_disk(), "");
}

TEST_F(Mlflow, ItCatchesUpDuringTraining) {
  serve();
  fail_requests("/", 502, 1);
  const auto errors = errors_of([&] {
    const auto accelerator = job();
    train(*accelerator, 1, 3);
    EXPECT_TRUE(detail::poll_until(
        [&] { return !state()["runs"].empty() && curve("loss") == rising_curve(1, 3); },
        std::chrono::minutes(1)));
    train(*accelerator, 4, 8);
  });
  EXPECT_TRUE(contains(errors, {"will try again: the server answered 502", "has caught up"}));
  EXPECT_EQ(curve("loss"), rising_curve(1, 8));
}

TEST_F(Mlflow, WhatAnOutageHoldsBackStaysOnDiskForTheNextJobWithThatServer) {
  serve();
  fail_requests("log-batch", 503);
  const auto errors = errors_of([&] {
    const auto accelerator = job();
    train(*accelerator, 1, 8);
    for (const char* text : {"one", "two"}) accelerator->log({{"sample", text}});
  });
  EXPECT_TRUE(contains(errors, {"lacks the last values", "kept in", "mlflow_unsent"}));
  EXPECT_EQ(run()["info"]["status"], "RUNNING");

  recover();
  set("MLFLOW_WORKSPACE", "another");
  job({});
  EXPECT_EQ(state()["requests"].back()["X-MLFLOW-WORKSPACE"], "another");
  EXPECT_EQ(curve("loss"), Curve());
  unsetenv("MLFLOW_WORKSPACE");
  job({});
  EXPECT_EQ(curve("loss"), rising_curve(1, 8));
  EXPECT_EQ(run()["files"], nlohmann::json({{"sample/8.txt", "one"}, {"sample/8_2.txt", "two"}}));
  EXPECT_EQ(run()["info"]["status"], "FINISHED");
  EXPECT_EQ(on_disk(), "");
}

TEST_F(Mlflow, AKilledJobLosesNothingUpToItsCheckpoint) {
  serve();
  fail_requests("/", 503);
  const pid_t child = start_process([&] {
    const auto accelerator = job();
    train(*accelerator, 1, 8);
    accelerator->save_state();
    return raise(SIGKILL);
  });
  EXPECT_EQ(exit_code(child), 128 + SIGKILL);
  recover();
  {
    const auto resumed = job({});
    resumed->load_state(at_step_5());
    train(*resumed, 6, 10);
  }
  EXPECT_EQ(curve("loss"), rising_curve(1, 10));
  EXPECT_EQ(state()["runs"].size(), 1U);
}

TEST_F(Mlflow, AServerThatIsDeadOrNeverAnswersOnlyCausesWarnings) {
  const auto server = detail::bind_loopback(0);
  set("MLFLOW_TRACKING_URI", fmt::format("http://127.0.0.1:{}", server.port));
  EXPECT_TRUE(contains(errors_of([&] { train(*job(), 1, 8); }), {"kept in"}));
  serve();
  fail_requests("/", 0);
  set("MLFLOW_HTTP_REQUEST_TIMEOUT", "1");
  set("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0");
  EXPECT_TRUE(contains(errors_of([&] { train(*job(), 1, 3); }), {"kept in"}));
}

TEST_F(Mlflow, ItNeedsNoDiskWhileTheServerAnswers) {
  serve();
  write("logs", "a file in place of the folder");
  EXPECT_EQ(errors_of([&] { train(*job(), 1, 8); }), "");
  EXPECT_EQ(curve("loss"), rising_curve(1, 8));
  fail_requests("/", 503);
  EXPECT_TRUE(contains(errors_of([&] { train(*job(), 1, 3); }), {"They are lost: cannot write"}));
}

TEST_F(Mlflow, EachStepIsThereOnceAndAValueThatDiffersIsKeptApart) {
  serve();
  config = {{"lr", 0.5}, {"model", "mlp"}};
  train(*job(), 1, 8);
  config.at("lr") = 0.25;
  for (const int offset : {0, 100, 200}) {
    const auto resumed = job({});
    resumed->load_state(at_step_5());
    train(*resumed, 6, 9, offset);
  }
  EXPECT_EQ(curve("loss"), rising_curve(1, 9));
  EXPECT_EQ(curve("loss.try2"), rising_curve(6, 9, 100));
  EXPECT_EQ(curve("loss.try3"), rising_curve(6, 9, 200));
  EXPECT_EQ(run()["params"],
            nlohmann::json({{"lr", "0.5"}, {"lr.try2", "0.25"}, {"model", "mlp"}}));
}

TEST_F(Mlflow, AProgramThatFailsAfterItsDestructorsHasAFailedRun) {
  serve();
  EXPECT_EQ(exit_code(start_process([&] {
              train(*job(), 1, 3);
              return 1;
            })),
            1);
  EXPECT_EQ(curve("loss"), rising_curve(1, 3));
  EXPECT_EQ(run()["info"]["status"], "FAILED");
}

TEST_F(Mlflow, NamesStayApartAndParametersKeepTheirSpelling) {
  serve();
  config = {{"on", true}, {"seed", (int64_t{1} << 60) + 1}, {"lr", 0.1F}, {"scale", 2.0}};
  job()->log({{"acc@1", 1}, {"acc#1", 2}, {"acc_1", 3}, {"损失", 4}, {"°C", 5}});
  EXPECT_EQ(
      run()["params"],
      nlohmann::json(
          {{"on", "True"}, {"seed", "1152921504606846977"}, {"lr", "0.1"}, {"scale", "2.0"}}));
  double value = 0;
  for (const char* key : {"acc_x40_1", "acc_x23_1", "acc_1", "损失", "_xC2__xB0_C"})
    EXPECT_EQ(curve(key), (Curve{{0, ++value}})) << key;
}

TEST_F(Mlflow, NoTwoNamesShareAKey) {
  const std::vector<std::string> parts{"", "a", "@", "_", "x40", "_x40_", "/", "."};
  std::map<std::string, std::string> names;
  for (size_t choice = 0; choice < 4096; ++choice) {
    std::string name(choice % 3 == 0 ? 250 : 0, 'n');
    for (const unsigned shift : {0U, 3U, 6U, 9U}) name += parts[(choice >> shift) % 8];
    const std::string key = detail::mlflow_key(name, detail::KeyLetters::Any);
    ASSERT_EQ(names.emplace(key, name).first->second, name);
    ASSERT_LE(key.size(), 250U);
    ASSERT_EQ(std::filesystem::path(key).lexically_normal().string(), key);
  }
}

TEST_F(Mlflow, WhatTheServerRejectsIsKeptAndHoldsNothingBack) {
  serve();
  fail_requests("artifacts", 500);
  const auto errors = errors_of([&] {
    const auto accelerator = job();
    accelerator->log({{"forbidden", 77}, {"sample", "some text"}});
    train(*accelerator, 1, 8);
  });
  EXPECT_TRUE(contains(errors, {"rejects metrics forbidden", "rejects a file"}));
  EXPECT_TRUE(contains(on_disk(), {"\"value\":77", "artifacts/sample/0.txt\nsome text"}));
  EXPECT_EQ(curve("loss"), rising_curve(1, 8));
  EXPECT_EQ(run()["info"]["status"], "FINISHED");
}

TEST_F(Mlflow, VariablesChooseTheExperimentTheRunAndItsTags) {
  serve();
  set("MLFLOW_EXPERIMENT_NAME", "chosen");
  set("MLFLOW_TAGS", R"({"team": "vision", "rank": 1})");
  job({});
  EXPECT_EQ(run()["info"]["experiment"], "chosen");
  EXPECT_EQ(run()["tags"]["team"], "vision");
  EXPECT_EQ(run()["tags"]["rank"], "1");

  set("MLFLOW_RUN_ID", "0");
  set("MLFLOW_TAGS", R"({"team": "speech"})");
  train(*job({.run_name = "first"}), 1, 3);
  EXPECT_EQ(curve("loss"), rising_curve(1, 3));
  EXPECT_EQ(run()["tags"]["team"], "speech");

  unsetenv("MLFLOW_EXPERIMENT_NAME");
  set("MLFLOW_EXPERIMENT_ID", "0");
  train(*job({.run_name = "second"}), 1, 2);
  EXPECT_EQ(curve("loss", 1), rising_curve(1, 2));
  EXPECT_EQ(run(1)["info"]["experiment"], "chosen");
}

TEST_F(Mlflow, AVariableThatCannotBeFollowedIsRefusedByName) {
  EXPECT_TRUE(refuses([&] { job(); }, {"MLFLOW_TRACKING_URI"}));
  const auto server = detail::bind_loopback(0);
  set("MLFLOW_TRACKING_URI", fmt::format("https://127.0.0.1:{}", server.port));
  for (const auto& [name, value] :
       detail::Environment{{"MLFLOW_TAGS", "team=vision"},
                           {"MLFLOW_RUN_CONTEXT", std::string(200, '[')},
                           {"MLFLOW_TRACKING_SERVER_CERT_PATH", "none"},
                           {"MLFLOW_TRACKING_TOKEN", "a\nb"},
                           {"MLFLOW_TRACKING_AWS_SIGV4", "true"},
                           {"MLFLOW_HTTP_REQUEST_TIMEOUT", "soon"}}) {
    set(name, value);
    EXPECT_TRUE(refuses([&] { job(); }, {name}));
    unsetenv(name.c_str());
  }
}

TEST_F(Mlflow, APrivateAuthorityIsTrustedOnlyIfAVariableNamesIt) {
  serve("https");
  const auto is_refused = [&] {
    project += "+";
    return contains(errors_of([&] { job({}); }), {"MLFLOW_TRACKING_SERVER_CERT_PATH"});
  };
  EXPECT_TRUE(is_refused());
  EXPECT_TRUE(state()["requests"].empty());
  for (const char* name : {"MLFLOW_TRACKING_SERVER_CERT_PATH", "REQUESTS_CA_BUNDLE",
                           "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    set(name, temp_dir() / "cert.pem");
    EXPECT_FALSE(is_refused()) << name;
    unsetenv(name);
  }
  set("MLFLOW_TRACKING_INSECURE_TLS", "true");
  EXPECT_FALSE(is_refused());
  EXPECT_EQ(state()["runs"].size(), 5U);
}

TEST_F(Mlflow, CredentialsReachTheServerButNoMessageFileOrRedirection) {
  serve();
  const auto sent_with = [&](int status) {
    fail_requests("/", status);
    const std::string seen = errors_of([&] { job({}); }) + on_disk();
    EXPECT_TRUE(contains(seen, {fmt::format("answered {}", status)}));
    for (const char* secret : {"secret", "c2VjcmV0"})
      EXPECT_FALSE(contains(seen, {secret})) << seen;
    return state()["requests"].back()["Authorization"];
  };
  set("MLFLOW_TRACKING_TOKEN", "secret");
  set("MLFLOW_TRACKING_USERNAME", "me");
  EXPECT_EQ(sent_with(307), "Bearer secret");
  create_directory(temp_dir() / ".mlflow");
  write(".mlflow/credentials", "[mlflow]\nmlflow_tracking_password = secret\n");
  EXPECT_EQ(sent_with(403), "Basic bWU6c2VjcmV0");
  set("MLFLOW_TRACKING_PASSWORD", "secret2");
  EXPECT_EQ(sent_with(401), "Basic bWU6c2VjcmV0Mg==");
  set("MLFLOW_TRACKING_URI", "http://me:secret%40@" + address);
  EXPECT_EQ(sent_with(500), "Basic bWU6c2VjcmV0QA==");
  EXPECT_FALSE(contains(state().dump(), {"elsewhere"}));
}

}  // namespace
}  // namespace accel::tests
