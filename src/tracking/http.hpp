#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/report.hpp"

namespace accel::detail {

/// A request failed in a way that a retry cannot fix, such as a wrong password.
class Refused : public Error {
 public:
  explicit Refused(std::string_view message) : Error(labelled(message)) {}
};

struct HttpServer {
  /// Begins with http:// or https://, and holds no credentials.
  std::string url;
  std::string token{};
  /// If `user` is set, the token is not sent.
  std::string user{};
  std::string password{};
  /// Extra request headers, each as "Name: value".
  std::vector<std::string> headers{};
  /// A file and a folder of certificate authorities. The file takes the place of the system's.
  std::string authorities_file{};
  std::string authorities_folder{};
  bool verifies_certificate = true;
  /// A PEM file with a certificate and its key.
  std::string client_certificate{};
  /// How long the server may stay silent.
  long timeout_seconds = 120;
};

struct HttpReply {
  long status = 0;
  std::string body{};
  /// The header Retry-After, in seconds, or 0.
  int64_t retry_after = 0;
};

/// Requests to one server, from one thread at a time. Redirects are not followed, so credentials
/// reach no other server.
class HttpClient {
 public:
  HttpClient() = default;
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  virtual ~HttpClient() = default;

  /// `target` is appended to the server's URL. Throws `Refused` if TLS verification fails, and
  /// `Error` if no reply comes in time.
  virtual HttpReply request(const char* method, const std::string& target, std::string_view body,
                            std::string_view content_type) = 0;
};

/// Throws in a build without libcurl. A request polls `gives_up`, and aborts when that is true.
std::unique_ptr<HttpClient> make_http_client(const HttpServer& server,
                                             const std::function<bool()>& gives_up);

}  // namespace accel::detail
