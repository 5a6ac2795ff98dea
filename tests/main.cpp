// accel_tests [SOURCE] [GoogleTest flags] runs the tests of one source file, such as
// data/loader_test.cpp. ctest starts one job per file, so no test can be left unregistered.
#include <accel/testing.hpp>

#include <fmt/format.h>

namespace {

std::string filter_for(std::string_view source) {
  const auto& tests = *testing::UnitTest::GetInstance();
  std::string filter;
  for (int index = 0; index < tests.total_test_suite_count(); ++index) {
    const auto& suite = *tests.GetTestSuite(index);
    for (int member = 0; member < suite.total_test_count(); ++member) {
      const auto& test = *suite.GetTestInfo(member);
      if (std::string_view(test.file()).ends_with(fmt::format("tests/{}", source))) {
        filter += fmt::format("{}.{}:", suite.name(), test.name());
      }
    }
  }
  return filter;
}

}  // namespace

int main(int argc, char** argv) try {
  testing::InitGoogleTest(&argc, argv);
  if (argc > 1) {
    testing::GTEST_FLAG(filter) = filter_for(argv[1]);
    if (testing::GTEST_FLAG(filter).empty()) throw std::invalid_argument("that file has no tests");
  }
  return accel::testing::run_all_tests();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
