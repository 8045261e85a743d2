#include "hub/remote.h"

#include <algorithm>
#include <cmath>
#include <regex>
#include <thread>

#include "base/hash.h"
#include "base/json.h"
#include "base/log.h"

namespace switchyard::hub {
namespace {

constexpr size_t kLongestListing = size_t{64} << 20;
constexpr int64_t kLargestFile = int64_t{1} << 46;
constexpr int64_t kLongestPauseSeconds = 600;  // The hub counts requests in windows of 300 s.

std::string checksum_in(const Response& response) {
  std::string etag = response.header("x-linked-etag");
  if (etag.empty()) etag = response.header("etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return is_sha1(etag) || is_sha256(etag) ? etag : "";
}

// From "Content-Range: bytes 100-199/200".
std::optional<int64_t> first_byte_of(const Response& response) {
  if (response.status != 206) return 0;
  const std::string range = response.header("content-range");
  const size_t start = range.find(' ') + 1;
  return as_count(range.substr(start, range.find('-') - start));
}

// `RateLimit: "api";r=0;t=55` says that no request is left for the next 55 s. Every answer has that
// header, so it counts only when the quota is used up.
int64_t asked_pause_seconds(const Response& response) {
  static const std::regex used_up(R"(; *r *= *0 *; *t *= *(\d{1,9}))");
  const std::string limits = response.header("ratelimit").substr(0, 1000);
  if (std::smatch match; response.status == 429 && std::regex_search(limits, match, used_up))
    return std::stoll(match.str(1)) + 1;  // It is rounded down.
  return as_count(response.header("retry-after")).value_or(0);
}

}  // namespace

Remote::Remote(ModelId id, const Settings& settings)
    : id_(std::move(id)), settings_(settings), http_(settings.endpoint, settings.token) {}

Listing Remote::list(int attempts) {
  const std::string source = "the answer of " + http_.origin();
  std::string body;
  const Request request{.path = listing_path(),
                        .patience_seconds = settings_.query_seconds,
                        .receive = [&](const Response&, std::string_view bytes) {
                          body += bytes;
                          require(body.size() <= kLongestListing, "{} is too long", source);
                        }};
  retry(attempts, [&] {
    body.clear();
    require_success(http_.send(request), "");
  });
  nlohmann::json model;
  try {
    model = parse_json_object(body, source);
  } catch (const InputError&) {
    // The parser quotes the text, and an error page may repeat the request with its token.
    reject("{} is not JSON; check HF_ENDPOINT and the proxy", source);
  }
  Listing listing{.commit = model["sha"].is_string() ? model["sha"].get<std::string>() : ""};
  require(is_sha1(listing.commit) && model["siblings"].is_array(),
          "{} does not name a commit and its files; check HF_ENDPOINT", source);
  require(!is_sha1(id_.revision) || listing.commit == id_.revision, "{} is about another commit",
          source);
  for (const nlohmann::json& file : model["siblings"]) {
    if (file.contains("rfilename") && file["rfilename"].is_string())
      listing.files.insert(file["rfilename"].get<std::string>());
  }
  return listing;
}

RemoteFile Remote::describe(const std::string& commit, const std::string& name) {
  Response response;
  retry(kAttempts, [&] {
    response = http_.send({path_of(commit, name), settings_.query_seconds});
    if (response.status / 100 != 3 || !response.headers.contains("x-linked-size"))
      require_success(response, name);
  });
  const std::string served = response.header("x-repo-commit");
  require(served.empty() || served == commit, "{} offers {} from another commit than {}",
          response.origin, name, commit);
  RemoteFile file{name, commit, checksum_in(response), as_count(response.header("x-linked-size"))};
  // Some mirrors tag every file with its commit.
  if (file.blob.empty() || file.blob == commit)
    file.blob = fmt::format("{}-{:016x}", commit, hash_bytes(name));
  if (!file.size && response.is_success()) file.size = as_count(response.header("content-length"));
  require(file.size.value_or(0) <= kLargestFile, "{} gives {} an impossible size", response.origin,
          name);
  return file;
}

void Remote::read(const RemoteFile& file, int64_t first_byte,
                  const std::function<void(int64_t, std::string_view)>& receive) {
  std::optional<int64_t> offset;
  const auto take = [&](const Response& response, std::string_view bytes) {
    if (!offset) {
      offset = first_byte_of(response);
      require(offset && *offset <= first_byte, "{} sent another part of {} than was asked for",
              response.origin, file.name);
    }
    receive(*offset, bytes);
    *offset += std::ssize(bytes);
  };
  const Response response =
      http_.send({path_of(file.commit, file.name), settings_.download_seconds, first_byte, take});
  constexpr int kRangeRefused = 416;
  if (response.status == kRangeRefused && first_byte > 0) return read(file, 0, receive);
  require_success(response, file.name);
}

void Remote::pause(int failures, const TransientError& error) const {
  const double seconds =
      std::max<double>(std::ldexp(settings_.first_pause_seconds, failures - 1),
                       std::min(error.asked_pause_seconds(), kLongestPauseSeconds));
  log::warn_on_any_rank(fmt::format("{}; trying again in {:.0f} s", error.what(), seconds));
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

std::string Remote::listing_path() const {
  return fmt::format("/api/models/{}/{}/revision/{}", id_.owner, id_.name,
                     url_encoded(id_.revision, false));
}

std::string Remote::path_of(const std::string& commit, const std::string& name) const {
  return fmt::format("/{}/{}/resolve/{}/{}", id_.owner, id_.name, commit, url_encoded(name, true));
}

// The server's own words are not repeated, since they may quote the token.
void Remote::require_success(const Response& response, const std::string& file) const {
  if (response.is_success()) return;
  const int status = response.status;
  const std::string answer = fmt::format("{} answers with status {}{}", response.origin, status,
                                         file.empty() ? "" : " for " + file);
  if (status == 408 || status == 429 || status >= 500)
    throw TransientError(answer, asked_pause_seconds(response));
  const std::string code = response.header("x-error-code");
  const char* remedy = settings_.token.empty()
                           ? "set HF_TOKEN to a token that may read it"
                           : "check that the token (HF_TOKEN, or the saved one) may read it";
  require(code != "GatedRepo", "the model is gated; accept its terms on its page at {}, and {}",
          response.origin, remedy);
  require(code != "RevisionNotFound", "the model has no revision {}", id_.revision);
  const bool is_denied = status == 401 || status == 403;
  // The hub does not tell strangers whether a private model exists.
  require(!file.empty() || !(is_denied || status == 404),
          "there is no such folder, and no such model is to be had ({}); if it is private or "
          "gated, {}",
          answer, remedy);
  require(!is_denied || response.origin != http_.origin(),
          "{}; if the model is private or gated, {}", answer, remedy);
  throw InputError(answer);
}

void Remote::retry(int attempts, const std::function<void()>& action) const {
  for (int attempt = 1;; ++attempt) {
    try {
      return action();
    } catch (const TransientError& error) {
      if (attempt >= attempts) throw;
      pause(attempt, error);
    }
  }
}

}  // namespace switchyard::hub
