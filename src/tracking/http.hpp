#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace accel::detail {

struct HttpServer {
  /// Begins with http:// or https://.
  std::string url;
  std::string token{};
  std::string user{};
  std::string password{};
};

struct HttpReply {
  long status = 0;
  std::string body{};
};

/// Requests to one server, from one thread at a time. Redirects are not followed.
class HttpClient {
 public:
  HttpClient() = default;
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  virtual ~HttpClient() = default;

  /// `target` follows the server's URL. Throws if no reply comes in time.
  virtual HttpReply request(const char* method, const std::string& target, std::string_view body,
                            std::string_view content_type) = 0;
};

/// Throws in a build without libcurl.
std::unique_ptr<HttpClient> make_http_client(const HttpServer& server);

}  // namespace accel::detail
