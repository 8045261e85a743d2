#include "hub/http.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <mutex>

#include "base/process.h"
#include "hub/names.h"

namespace switchyard::hub {
namespace {

// The part of curl.h that is used, so that the build needs no libcurl. Its ABI fixes the numbers.
constexpr long kGlobalDefault = 3;
constexpr int kOptLowSpeedLimit = 19;
constexpr int kOptLowSpeedTime = 20;
constexpr int kOptNoBody = 44;
constexpr int kOptConnectTimeout = 78;
constexpr int kOptBufferSize = 98;
constexpr int kOptNoSignal = 99;
constexpr int kOptWriteData = 10001;
constexpr int kOptUrl = 10002;
constexpr int kOptRange = 10007;
constexpr int kOptErrorBuffer = 10010;
constexpr int kOptUserAgent = 10018;
constexpr int kOptHttpHeader = 10023;
constexpr int kOptHeaderData = 10029;
constexpr int kOptCaInfo = 10065;
constexpr int kOptCaPath = 10097;
constexpr int kOptWriteFunction = 20011;
constexpr int kOptHeaderFunction = 20079;
constexpr int kInfoRedirectUrl = 0x100000 + 31;
constexpr int kUrlPartUrl = 0;
constexpr int kUrlPartScheme = 1;
constexpr int kUrlPartHost = 5;
constexpr int kUrlPartPort = 6;
constexpr unsigned kUrlDefaultPort = 1;
constexpr int kPeerFailedVerification = 60;
constexpr int kSslCacertBadFile = 77;
constexpr size_t kErrorSize = 256;

constexpr int kMostRedirects = 10;
constexpr int64_t kMostSecondsToConnect = 30;

Library load_libcurl() {
  std::vector<std::string> names{"libcurl.so.4", "libcurl-gnutls.so.4"};
#ifdef SWITCHYARD_LIBCURL_PATH
  names.insert(names.begin() + 1, SWITCHYARD_LIBCURL_PATH);  // After an installed package's own.
#endif
  const Library curl("SWITCHYARD_LIBCURL", std::move(names));
  static std::once_flag once;
  std::call_once(once, curl.find<int(long)>("curl_global_init"), kGlobalDefault);
  return curl;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

// What libcurl's callbacks see. No exception may pass through it.
struct Transfer {
  const Request& request;
  Response& response;
  std::exception_ptr failure;
};

size_t take_header(char* data, size_t, size_t size, void* transfer) {
  Response& response = static_cast<Transfer*>(transfer)->response;
  const std::string_view line(data, size);
  if (line.starts_with("HTTP/")) {
    response.status = static_cast<int>(as_count(line.substr(line.find(' ') + 1, 3)).value_or(0));
    std::erase_if(response.headers,
                  [](const auto& header) { return !header.first.starts_with("x-linked-"); });
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    response.headers.emplace(lower_case(line.substr(0, colon)), trimmed(line.substr(colon + 1)));
  }
  return size;
}

size_t take_body(char* data, size_t, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  try {
    if (transfer.response.is_success()) transfer.request.receive(transfer.response, {data, size});
    return size;
  } catch (...) {
    transfer.failure = std::current_exception();
    return size + 1;  // Any other count ends the transfer.
  }
}

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(std::string endpoint, std::string token)
    : curl_(load_libcurl()),
      endpoint_(std::move(endpoint)),
      origin_(origin_of(endpoint_)),
      token_(std::move(token)) {
  // Its value may hold a password.
  require(!origin_.empty(), "HF_ENDPOINT must be a URL that starts with https:// or http://");
  const auto release = curl_.find<void(void*)>("curl_easy_cleanup");
  handle_.reset(curl_.find<void*()>("curl_easy_init")(), release);
  require(handle_ != nullptr, "libcurl failed to start");
}

// The parser is the one that makes the connection, so the two cannot disagree about the host.
std::string HttpClient::origin_of(const std::string& url) const {
  const auto release = curl_.find<void(void*)>("curl_url_cleanup");
  const std::shared_ptr<void> parsed(curl_.find<void*()>("curl_url")(), release);
  const auto set = curl_.find<int(void*, int, const char*, unsigned)>("curl_url_set");
  if (set(parsed.get(), kUrlPartUrl, url.c_str(), 0) != 0) return "";
  const auto part = [&](int which) {
    char* text = nullptr;
    curl_.find<int(void*, int, char**, unsigned)>("curl_url_get")(parsed.get(), which, &text,
                                                                  kUrlDefaultPort);
    std::string copy = lower_case(text != nullptr ? text : "");
    curl_.find<void(void*)>("curl_free")(text);
    return copy;
  };
  const std::string scheme = part(kUrlPartScheme);
  if (scheme != "https" && scheme != "http") return "";
  return fmt::format("{}://{}:{}", scheme, part(kUrlPartHost), part(kUrlPartPort));
}

Response HttpClient::send(const Request& request) {
  Response response;
  std::string url = endpoint_ + request.path;
  bool with_token = !token_.empty();
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    response.origin = origin_of(url);
    require(!response.origin.empty(), "{} redirects to something other than HTTP", origin_);
    with_token = with_token && response.origin == origin_;
    url = exchange(url, with_token, request, response);
    // The hub describes a large file itself, so the place that stores it need not be asked.
    const bool is_answered = !request.receive && response.headers.contains("x-linked-size");
    if (url.empty() || is_answered) return response;
  }
  reject("{} redirects more than {} times", origin_, kMostRedirects);
}

std::string HttpClient::exchange(const std::string& url, bool with_token, const Request& request,
                                 Response& response) {
  void* const handle = handle_.get();
  Transfer transfer{request, response};
  std::array<char, kErrorSize> cause{};
  // After the exchange, the handle must not point to these locals.
  const std::shared_ptr<void> reset(handle, curl_.find<void(void*)>("curl_easy_reset"));
  const auto set = [&](int option, auto value) {
    curl_.find<int(void*, int, ...)>("curl_easy_setopt")(handle, option, value);
  };
  const auto append = curl_.find<void*(void*, const char*)>("curl_slist_append");
  const auto release = curl_.find<void(void*)>("curl_slist_free_all");
  const std::shared_ptr<void> headers(append(nullptr, "Accept-Encoding: identity"), release);
  if (with_token) append(headers.get(), ("Authorization: Bearer " + token_).c_str());

  set(kOptUrl, url.c_str());
  set(kOptHttpHeader, headers.get());
  set(kOptUserAgent, "switchyard");
  if (!request.receive) set(kOptNoBody, 1L);
  if (request.first_byte > 0) set(kOptRange, fmt::format("{}-", request.first_byte).c_str());
  set(kOptNoSignal, 1L);
  set(kOptBufferSize, 1L << 19);
  set(kOptConnectTimeout, long{std::min(request.patience_seconds, kMostSecondsToConnect)});
  set(kOptLowSpeedLimit, 1L);
  set(kOptLowSpeedTime, long{request.patience_seconds});
  set(kOptErrorBuffer, cause.data());
  set(kOptHeaderFunction, &take_header);
  set(kOptHeaderData, &transfer);
  set(kOptWriteFunction, &take_body);
  set(kOptWriteData, &transfer);
  // libcurl reads the variables for proxies itself, but not these. The last that is set holds.
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (const auto bundle = environment(name)) set(kOptCaInfo, bundle->c_str());
  }
  if (const auto folder = environment("SSL_CERT_DIR")) set(kOptCaPath, folder->c_str());

  const int error = curl_.find<int(void*)>("curl_easy_perform")(handle);
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (error != 0) {
    const std::string message = fmt::format(
        "the connection to {} failed: {}", response.origin,
        cause[0] != 0 ? cause.data() : curl_.find<const char*(int)>("curl_easy_strerror")(error));
    require(error != kPeerFailedVerification && error != kSslCacertBadFile,
            "{}; name the certificates to trust in REQUESTS_CA_BUNDLE", message);
    throw TransientError(message);
  }
  const char* next = nullptr;
  curl_.find<int(void*, int, ...)>("curl_easy_getinfo")(handle, kInfoRedirectUrl, &next);
  return next != nullptr ? next : "";
}

}  // namespace switchyard::hub
