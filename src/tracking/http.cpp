#include "tracking/http.hpp"

#include <curl/curl.h>

#include <array>

#include "base/report.hpp"

namespace accel::detail {
namespace {

size_t take_reply(const char* bytes, size_t /*one*/, size_t count, void* body) {
  constexpr size_t longest = size_t{64} << 20;
  auto& text = *static_cast<std::string*>(body);
  return text.append(bytes, count).size() <= longest ? count : 0;
}

class CurlClient final : public HttpClient {
 public:
  explicit CurlClient(const HttpServer& server) : url_(server.url) {
    if (!handle_) fail("libcurl could not start");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, 10L);
    // A deadline for the whole request would cut off a large upload.
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, 60L);
    set(CURLOPT_WRITEFUNCTION, take_reply);
    set(CURLOPT_ERRORBUFFER, reason_.data());
    if (!server.user.empty()) {
      set(CURLOPT_USERNAME, server.user.c_str());
      set(CURLOPT_PASSWORD, server.password.c_str());
    } else if (!server.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, server.token.c_str());
    }
  }

  HttpReply request(const char* method, const std::string& target, std::string_view body,
                    std::string_view content_type) override {
    const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
        curl_slist_append(nullptr, fmt::format("Content-Type: {}", content_type).c_str()),
        curl_slist_free_all);
    HttpReply reply;
    set(CURLOPT_URL, (url_ + target).c_str());
    set(CURLOPT_HTTPHEADER, headers.get());
    set(CURLOPT_WRITEDATA, &reply.body);
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
    set(CURLOPT_COPYPOSTFIELDS, std::string(body).c_str());
    if (std::string_view(method) == "GET") set(CURLOPT_HTTPGET, 1L);
    set(CURLOPT_CUSTOMREQUEST, method);
    reason_[0] = '\0';
    if (const CURLcode code = curl_easy_perform(handle_.get()); code != CURLE_OK) {
      fail("{}", reason_[0] != '\0' ? reason_.data() : curl_easy_strerror(code));
    }
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &reply.status);
    return reply;
  }

 private:
  void set(CURLoption option, auto value) { curl_easy_setopt(handle_.get(), option, value); }

  std::string url_;
  std::array<char, CURL_ERROR_SIZE> reason_{};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace

std::unique_ptr<HttpClient> make_http_client(const HttpServer& server) {
  return std::make_unique<CurlClient>(server);
}

}  // namespace accel::detail
