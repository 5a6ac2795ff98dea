#include "cli/forwarding.hpp"

#include <algorithm>
#include <cctype>
#include <set>

#include "base/console.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "cli/failure_mark.hpp"
#include "cli/standard_input.hpp"
#include "config/schema.hpp"

namespace accel::detail {
namespace {

constexpr const char* forward_variable = "ACCEL_FORWARD_ENV";

bool configures_a_library(std::string_view name) {
  constexpr std::array names{"PATH",
                             "LD_LIBRARY_PATH",
                             "LD_PRELOAD",
                             "GLIBC_TUNABLES",
                             "LANG",
                             "TZ",
                             "MASTER_ADDR",
                             "MASTER_PORT",
                             "SSL_CERT_FILE",
                             "SSL_CERT_DIR",
                             "REQUESTS_CA_BUNDLE",
                             "CURL_CA_BUNDLE",
                             "RUN_SLOW"};
  constexpr std::array prefixes{"LC_",   "OMP_",    "GOMP_",    "KMP_",  "MKL_",    "OPENBLAS_",
                                "DNNL_", "ONEDNN_", "ATEN_",    "CUDA_", "CUBLAS_", "CUDNN_",
                                "NCCL_", "TORCH_",  "PYTORCH_", "UCX_",  "FI_",     "MLFLOW_",
                                "ASAN_", "TSAN_",   "UBSAN_"};
  return std::ranges::count(names, name) > 0 ||
         std::ranges::any_of(prefixes, [&](const char* start) { return name.starts_with(start); });
}

// mpirun would take anything else for a pattern or a value.
bool is_plain_name(std::string_view name) {
  return std::ranges::all_of(
      name, [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; });
}

}  // namespace

bool may_be_secret(std::string_view name, std::string_view value) {
  const std::string words = fmt::format("_{}_", upper_case(name));
  for (const char* part : {"TOKEN", "SECRET", "PASSW", "_PASS_", "PASSPHRASE", "CREDENTIAL",
                           "_KEY_", "APIKEY", "_AUTH", "COOKIE", "HEADER", "USERNAME"}) {
    if (words.find(part) != std::string::npos) return true;
  }
  const size_t scheme = value.find("://");
  return scheme != std::string_view::npos &&
         value.find_first_of("@?", scheme) != std::string_view::npos;
}

std::vector<std::string> forwarded_variables(const Environment& environment) {
  std::set<std::string> wanted{"ACCEL_RESTART_COUNT", terminal_variable, failure_token_variable,
                               input_variable};
  for (const Key& key : all_keys()) {
    if (key.row->reaches_ranks) wanted.insert(key.variable());
  }
  for (const std::string& name : split(variable_or_empty(environment, forward_variable), ',')) {
    if (!is_plain_name(name) || !environment.contains(name)) {
      // What follows an equals sign may be the secret itself.
      fail("{} lists '{}', but must list the names of variables that are set, with commas",
           forward_variable, printable(name.substr(0, name.find('='))));
    }
    wanted.insert(name);
  }
  std::vector<std::string> names;
  for (const auto& [name, value] : environment) {
    if (wanted.contains(name) ||
        (is_plain_name(name) && configures_a_library(name) && !may_be_secret(name, value))) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace accel::detail
