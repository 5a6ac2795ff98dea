#include "foreign/plain.hpp"

namespace accel::tests::foreign {
namespace {

class CHost : public FileTest {
 protected:
  testing::RunResult run_in(const std::string& name, const std::string& step_to_die_at) {
    create_directories(temp_dir() / name);
    make_script().save(temp_dir() / name / "model.pt");
    return testing::launch(4, {"--cpu", "--log_with=jsonl", C_HOST, step_to_die_at},
                           {.directory = temp_dir() / name});
  }
};

TEST_F(CHost, ItTrainsOnHalfOfItsRanksAndResumesExactlyAfterAKill) {
  const auto whole = run_in("whole", "-1");
  ASSERT_TRUE(succeeded(whole));
  ASSERT_TRUE(contains(whole.output, {"rows=3 found=0", "total="}));
  EXPECT_TRUE(has_trained_as_the_hosts(temp_dir() / "whole/trained", 8));
  std::string logged;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(temp_dir() / "whole/logs")) {
    if (entry.path().filename() == "metrics.jsonl") logged += read_file(entry.path());
  }
  EXPECT_TRUE(contains(logged, {"\"loss\""}));

  EXPECT_NE(run_in("killed", "5").exit_code, 0);
  const auto resumed = run_in("killed", "-1");
  ASSERT_TRUE(succeeded(resumed));
  const size_t total = whole.output.find("total=");
  const std::string line = whole.output.substr(total, whole.output.find('\n', total) - total);
  EXPECT_TRUE(contains(resumed.output, {"found=1", line}));
  EXPECT_EQ(read_file(temp_dir() / "killed/trained/model.safetensors"),
            read_file(temp_dir() / "whole/trained/model.safetensors"));
}

}  // namespace
}  // namespace accel::tests::foreign
