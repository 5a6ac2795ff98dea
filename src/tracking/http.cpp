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

int ask_whether_to_give_up(void* gives_up, curl_off_t /*download*/, curl_off_t /*downloaded*/,
                           curl_off_t /*upload*/, curl_off_t /*uploaded*/) {
  return (*static_cast<std::function<bool()>*>(gives_up))() ? 1 : 0;
}

class CurlClient final : public HttpClient {
 public:
  CurlClient(const HttpServer& server, std::function<bool()> gives_up)
      : url_(server.url), headers_(server.headers), gives_up_(std::move(gives_up)) {
    if (!handle_) fail("libcurl could not start");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, std::min(10L, server.timeout_seconds));
    // A deadline for the whole request would cut off a large upload.
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, server.timeout_seconds);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFOFUNCTION, ask_whether_to_give_up);
    set(CURLOPT_XFERINFODATA, &gives_up_);
    set(CURLOPT_WRITEFUNCTION, take_reply);
    set(CURLOPT_ERRORBUFFER, reason_.data());
    if (!server.user.empty()) {
      set(CURLOPT_USERNAME, server.user.c_str());
      set(CURLOPT_PASSWORD, server.password.c_str());
    } else if (!server.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, server.token.c_str());
    }
    set_certificates(server);
  }

  HttpReply request(const char* method, const std::string& target, std::string_view body,
                    std::string_view content_type) override {
    const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
        curl_slist_append(nullptr, fmt::format("Content-Type: {}", content_type).c_str()),
        curl_slist_free_all);
    for (const std::string& header : headers_) curl_slist_append(headers.get(), header.c_str());
    HttpReply reply;
    set(CURLOPT_URL, (url_ + target).c_str());
    set(CURLOPT_HTTPHEADER, headers.get());
    set(CURLOPT_WRITEDATA, &reply.body);
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
    set(CURLOPT_COPYPOSTFIELDS, std::string(body).c_str());
    if (std::string_view(method) == "GET") set(CURLOPT_HTTPGET, 1L);
    set(CURLOPT_CUSTOMREQUEST, method);
    reason_[0] = '\0';
    const CURLcode code =
        gives_up_() ? CURLE_ABORTED_BY_CALLBACK : curl_easy_perform(handle_.get());
    if (code != CURLE_OK) report(code);
#if LIBCURL_VERSION_NUM >= 0x074200
    curl_off_t retry_after = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RETRY_AFTER, &retry_after);
    reply.retry_after = retry_after;
#endif
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &reply.status);
    return reply;
  }

 private:
  void set(CURLoption option, auto value) { curl_easy_setopt(handle_.get(), option, value); }

  void set_certificates(const HttpServer& server) {
    const auto or_null = [](const std::string& path) {
      return path.empty() ? nullptr : path.c_str();
    };
    if (!server.authorities_file.empty()) set(CURLOPT_CAINFO, server.authorities_file.c_str());
    if (!server.authorities_file.empty() || !server.authorities_folder.empty())
      set(CURLOPT_CAPATH, or_null(server.authorities_folder));
    set(CURLOPT_SSLCERT, or_null(server.client_certificate));
    if (server.verifies_certificate) return;
    set(CURLOPT_SSL_VERIFYPEER, 0L);
    set(CURLOPT_SSL_VERIFYHOST, 0L);
  }

  [[noreturn]] void report(CURLcode code) const {
    const char* reason = reason_[0] != '\0' ? reason_.data() : curl_easy_strerror(code);
    if (code == CURLE_ABORTED_BY_CALLBACK) fail("the server does not answer");
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
      throw Refused(fmt::format(
          "{}. MLFLOW_TRACKING_SERVER_CERT_PATH names the certificate authority to trust.",
          reason));
    }
    if (code == CURLE_SSL_CERTPROBLEM) throw Refused(reason);
    // The reason could quote a password that was not percent-encoded.
    if (code == CURLE_URL_MALFORMAT) throw Refused("MLFLOW_TRACKING_URI is not a valid URL");
    fail("{}", reason);
  }

  std::string url_;
  std::vector<std::string> headers_;
  std::function<bool()> gives_up_;
  std::array<char, CURL_ERROR_SIZE> reason_{};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace

std::unique_ptr<HttpClient> make_http_client(const HttpServer& server,
                                             const std::function<bool()>& gives_up) {
  return std::make_unique<CurlClient>(server, gives_up);
}

}  // namespace accel::detail
