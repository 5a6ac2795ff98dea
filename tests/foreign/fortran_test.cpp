#include "foreign/plain.hpp"

namespace accel::tests::foreign {
namespace {

using Fortran = FileTest;

TEST_F(Fortran, SectionsOfArraysTrainAsInPlainLibTorch) {
  make_script().save(temp_dir() / "model.pt");
  const auto result = testing::launch(2, {"--cpu", FORTRAN_HOST}, {.directory = temp_dir()});
  ASSERT_TRUE(succeeded(result));
  EXPECT_TRUE(has_trained_as_the_hosts(temp_dir() / "with_loss", 8));
  EXPECT_TRUE(has_trained_as_the_hosts(temp_dir() / "with_gradient", 8));
  EXPECT_TRUE(contains(result.output, {"input 0 has no type that accel takes"}));
}

TEST_F(Fortran, TheSurrogateOfTheExampleLearnsToPredictUnseenStates) {
  const testing::RunOptions here{.directory = temp_dir()};
  ASSERT_TRUE(
      succeeded(testing::run({"python3", PROJECT_FOLDER "/examples/fortran/make_model.py"}, here)));
  const auto result = testing::launch(2, {"--cpu", BURGERS_EXAMPLE}, here);
  ASSERT_TRUE(succeeded(result));
  const auto error = [&](const std::string& label) {
    return std::stod(result.output.substr(result.output.find(label) + label.size()));
  };
  EXPECT_LT(error("after training:"), error("before training:") / 10) << result.output;
  EXPECT_LT(error("after training:"), error("stands still:") / 10) << result.output;
}

}  // namespace
}  // namespace accel::tests::foreign
