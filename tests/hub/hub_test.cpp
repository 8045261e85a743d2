#include "hub/hub.h"

#include <array>
#include <future>

#include "base/log.h"
#include "base/storage/file_lock.h"
#include "tests/hub/mock_hub.h"
#include "tests/hub/mock_server.h"

namespace switchyard::test::mock_hub {
namespace {

TEST_F(Hub, ChecksumsAreThoseOfSha256sumAndGit) {
  const fs::path file = scratch.write("file", "hello\n");
  EXPECT_EQ(hub::sha256_of(file),
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03");
  EXPECT_EQ(hub::git_blob_id_of(file), "ce013625030ba8dba906f756967f9e9ca394464a");
}

TEST_F(Hub, FillsTheCacheInTheLayoutOfHuggingfaceHub) {
  const fs::path snapshot = resolve();
  EXPECT_EQ(snapshot, model / "snapshots" / kCommit);
  EXPECT_THAT(files_in(snapshot),
              ElementsAre("additional_chat_templates/tool use.jinja", "config.json", "merges.txt",
                          kWeights, "tokenizer.json"));
  for (const std::string& name : files_in(snapshot)) {
    EXPECT_EQ(content(snapshot / name), files.at(name));
    EXPECT_EQ(fs::read_symlink(snapshot / name),
              (name.ends_with(".jinja") ? "../../../blobs/" : "../../blobs/") + blob_of(name));
  }
  EXPECT_EQ(files_in(model / "blobs").size(), 5);
  EXPECT_EQ(content(model / "refs/main"), kCommit);
  EXPECT_EQ(content(model / ".no_exist" / kCommit / "chat_template.jinja"), "");
}

TEST_F(Hub, FetchesWeightsOnlyWhenTheyAreWantedAndNothingTwice) {
  EXPECT_FALSE(fs::exists(resolve(Wanted::kDescription) / kWeights));
  EXPECT_TRUE(fs::exists(resolve() / kWeights));
  server.take_requests();
  resolve();
  EXPECT_EQ(server.take_requests().size(), 1);
  resolve(Wanted::kWeights, "acme/tiny@" + kCommit);
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(Hub, FetchesTheProcessorAndTheModulesThatOutputsMayNeed) {
  files["tokenization_own.py"] = "class Own: ...";
  files["modeling_own.py"] = "class Model: ...";
  files["media_utils.py"] = "def resize(): ...";
  files["video_preprocessor_config.json"] = "{}";
  files["inference/convert.py"] = "print()";
  const fs::path snapshot = resolve(Wanted::kDescription);
  EXPECT_EQ(content(snapshot / "tokenization_own.py"), "class Own: ...");
  EXPECT_EQ(content(snapshot / "modeling_own.py"), "class Model: ...");
  EXPECT_EQ(content(snapshot / "media_utils.py"), "def resize(): ...");
  EXPECT_EQ(content(snapshot / "video_preprocessor_config.json"), "{}");
  EXPECT_FALSE(fs::exists(snapshot / "inference"));
}

TEST_F(Hub, ATokeniserNeedsNoConfig) {
  files.erase("config.json");
  EXPECT_TRUE(fs::exists(resolve(Wanted::kDescription) / "tokenizer.json"));
  EXPECT_THAT(refusal(), HasSubstr("has no config.json"));
}

TEST_F(Hub, FetchesTheShardsThatTheIndexNames) {
  use_shards({"one.safetensors", "two.safetensors"});
  files["consolidated.safetensors"] = "the same again";
  const fs::path snapshot = resolve();
  EXPECT_EQ(content(snapshot / "two.safetensors"), "two.safetensors");
  EXPECT_FALSE(fs::exists(snapshot / "consolidated.safetensors"));

  fs::remove(model / "blobs" / blob_of("one.safetensors"));
  settings.offline = true;
  EXPECT_THAT(refusal(), HasSubstr("one.safetensors is not in the cache"));
  settings.offline = false;
  EXPECT_EQ(content(resolve() / "one.safetensors"), "one.safetensors");
}

TEST_F(Hub, ARevisionMayHoldSlashes) {
  resolve(Wanted::kDescription, "acme/tiny@refs/pr/1");
  EXPECT_EQ(server.take_requests().at(0).path, "/api/models/acme/tiny/revision/refs%2Fpr%2F1");
  EXPECT_EQ(content(model / "refs/refs/pr/1"), kCommit);
}

TEST_F(Hub, ANewCommitReusesBlobsAndReplacesTheOldOnlyOnceItIsWhole) {
  resolve();
  ranges();
  commit = kNextCommit;
  files["config.json"] = R"({"new": 1})";
  tamper = [](const Request& request, Reply& reply) {
    if (request.path.ends_with(kWeights)) reply = {404};
  };
  EXPECT_THAT(refusal(), HasSubstr("status 404 for model.safetensors"));
  EXPECT_EQ(content(model / "refs/main"), kCommit);
  tamper = [](const Request&, Reply&) {};
  EXPECT_EQ(content(resolve() / "config.json"), files["config.json"]);
  EXPECT_EQ(content(model / "refs/main"), kNextCommit);
  EXPECT_THAT(ranges(), IsEmpty());
}

TEST_F(Hub, RefusesFilesOfAnotherCommit) {
  EXPECT_THAT(refusal("acme/tiny@" + kNextCommit), HasSubstr("another commit"));
  tamper = [](const Request&, Reply& reply) { reply.headers["X-Repo-Commit"] = kNextCommit; };
  EXPECT_THAT(refusal(), HasSubstr("another commit"));
}

TEST_F(Hub, ResumesForAsLongAsEachAttemptGetsFurther) {
  tamper = [](const Request& request, Reply& reply) {
    if (gets_weights(request)) reply.hang_up_after = 1500;
  };
  EXPECT_EQ(content(resolve() / kWeights), files[kWeights]);
  EXPECT_THAT(ranges(), ElementsAre("", "bytes=1500-", "bytes=3000-", "bytes=4500-", "bytes=6000-",
                                    "bytes=7500-", "bytes=9000-"));
}

TEST_F(Hub, ResumesWhatAnEarlierRunLeft) {
  tamper = [](const Request& request, Reply& reply) {
    if (gets_weights(request) && reply.status != 302)
      reply.hang_up_after = reply.status == 200 ? 4000 : 0;
  };
  EXPECT_THAT(refusal(), HasSubstr("a new run will resume"));
  ranges();
  tamper = [](const Request&, Reply&) {};
  EXPECT_EQ(content(resolve() / kWeights), files[kWeights]);
  EXPECT_THAT(ranges(), ElementsAre("bytes=4000-"));
}

TEST_F(Hub, StartsAgainIfTheServerIgnoresOrRefusesTheRange) {
  for (const Reply& instead : {Reply{.body = files[kWeights]}, Reply{416}}) {
    fs::remove_all(settings.cache);
    leave_partial_weights(files[kWeights].substr(0, 4000));
    tamper = [&](const Request& request, Reply& reply) {
      if (reply.status == 206 && gets_weights(request)) reply = instead;
    };
    EXPECT_EQ(content(resolve() / kWeights), files[kWeights]);
    EXPECT_EQ(ranges().size(), instead.status == 200 ? 1 : 2);
  }
}

TEST_F(Hub, StartsAgainIfWhatWasLeftIsWrong) {
  for (const size_t size : {4000, 10000, 20000}) {
    fs::remove_all(settings.cache);
    leave_partial_weights(std::string(size, '?'));
    EXPECT_EQ(content(resolve() / kWeights), files[kWeights]) << size;
  }
}

TEST_F(Hub, KeepsNothingOfTheWrongChecksumOrSize) {
  const auto refusal_with = [&](const std::string& name, const std::string& body) {
    tamper = [&](const Request& request, Reply& reply) {
      if (request.method == "GET" && request.path.ends_with(name) && reply.status < 300)
        reply = {.body = body};
    };
    const std::string message = refusal();
    EXPECT_FALSE(fs::exists(model / "blobs" / blob_of(name)));
    EXPECT_FALSE(fs::exists(model / "snapshots" / kCommit / name));
    return message;
  };
  EXPECT_THAT(refusal_with("config.json", "[]"), HasSubstr("wrong checksum"));
  EXPECT_THAT(refusal_with(kWeights, std::string(10000, '?')), HasSubstr("wrong checksum"));
  EXPECT_THAT(refusal_with(kWeights, std::string(10001, '?')), HasSubstr("sent more"));
  EXPECT_THAT(refusal_with(kWeights, "short"), HasSubstr("ends after 5 of its 10000 bytes"));
}

TEST_F(Hub, DoesWithoutSizesAndChecksums) {
  tamper = [](const Request&, Reply& reply) {
    for (const char* name : {"X-Linked-Etag", "X-Linked-Size", "ETag"}) reply.headers.erase(name);
    reply.has_length = false;
  };
  const fs::path snapshot = resolve();
  for (const std::string& name : files_in(snapshot))
    EXPECT_EQ(content(snapshot / name), files.at(name));
}

TEST_F(Hub, AFileThatCannotBeCheckedMustArriveAlikeTwice) {
  std::vector<size_t> cuts;  // Taken from the back.
  tamper = [&](const Request& request, Reply& reply) {
    for (const char* name : {"X-Linked-Etag", "X-Linked-Size", "ETag"}) reply.headers.erase(name);
    reply.has_length = false;
    if (!gets_weights(request) || reply.status != 200 || cuts.empty()) return;
    reply.body.resize(cuts.back());
    cuts.pop_back();
  };
  cuts = {1, 2, 3, 4};
  EXPECT_THAT(refusal(), HasSubstr("neither a size nor a checksum, and differs each time"));
  cuts = {4000};
  EXPECT_EQ(content(resolve() / kWeights), files[kWeights]);
}

TEST_F(Hub, TakesAMirrorThatTagsEveryFileWithItsCommit) {
  tamper = [](const Request&, Reply& reply) {
    reply.headers.erase("X-Linked-Etag");
    if (reply.headers.contains("X-Repo-Commit"))
      reply.headers["ETag"] = reply.headers["X-Repo-Commit"];
  };
  EXPECT_EQ(content(resolve() / "config.json"), files.at("config.json"));
}

TEST_F(Hub, RetriesTransientErrorsAFewTimes) {
  tamper = [](const Request&, Reply& reply) { reply = {503}; };
  EXPECT_THAT(refusal(), AllOf(HasSubstr("nor all in the cache"), HasSubstr("status 503")));
  EXPECT_EQ(server.take_requests().size(), hub::kAttempts);
  std::set<std::string> seen;
  tamper = [&](const Request& request, Reply& reply) {
    if (seen.insert(request.method + request.path).second) reply = {429};
  };
  EXPECT_EQ(content(resolve() / kWeights), files[kWeights]);
}

TEST_F(Hub, WaitsUntilAQuotaThatIsUsedUpIsRenewed) {
  const auto asked_pause = [&](int status, const MockServer::Headers& headers) -> int64_t {
    tamper = [&](const Request&, Reply& reply) { reply = {status, headers}; };
    try {
      hub::Remote({"acme", "tiny"}, settings).list(1);
    } catch (const hub::TransientError& error) {
      return error.asked_pause_seconds();
    }
    return -1;
  };
  EXPECT_EQ(asked_pause(429, {{"RateLimit", R"("api";r=0;t=55)"}, {"Retry-After", "3"}}), 56);
  EXPECT_EQ(asked_pause(429, {{"ratelimit", R"("pages";r=9;t=1, "api"; r=0; t=299)"}}), 300);
  EXPECT_EQ(asked_pause(429, {{"RateLimit", R"("api";r=40;t=55)"}, {"Retry-After", "3"}}), 3);
  EXPECT_EQ(asked_pause(503, {{"RateLimit", R"("api";r=0;t=55)"}}), 0);

  const log::Stopwatch watch;
  tamper = [&](const Request&, Reply& reply) {
    if (watch.seconds() < 0.9) reply = {429, {{"RateLimit", R"("api";r=0;t=0)"}}};
  };
  EXPECT_EQ(content(resolve() / kWeights), files[kWeights]);
}

TEST_F(Hub, AJobAsksOnceForAllItsRanksAndKeepsToThatCommit) {
  const auto listings_for_a_job = [&](const std::function<std::string()>& rank) {
    settings.job_start = log::wall_time();
    std::array<std::future<std::string>, 8> ranks;
    for (auto& each : ranks) each = std::async(std::launch::async, rank);
    std::set<std::string> outcomes;
    for (auto& each : ranks) outcomes.insert(each.get());
    EXPECT_EQ(outcomes.size(), 1);
    return std::ranges::count_if(server.take_requests(), is_listing);
  };
  tamper = [](const Request&, Reply& reply) { reply = {503}; };
  EXPECT_EQ(listings_for_a_job([&] { return refusal(); }), hub::kAttempts);
  tamper = [](const Request&, Reply&) {};
  const auto load = [&] { return resolve(Wanted::kDescription).string() + resolve().string(); };
  EXPECT_EQ(listings_for_a_job(load), 1);

  commit = kNextCommit;
  EXPECT_EQ(resolve().filename(), kCommit);
  EXPECT_EQ(listings_for_a_job(load), 1);
  EXPECT_EQ(resolve().filename(), kNextCommit);
}

TEST_F(Hub, UsesAWholeSnapshotWithAWarningWhenTheHubFails) {
  const fs::path snapshot = resolve(Wanted::kDescription);
  tamper = [](const Request&, Reply& reply) { reply.hang_up_after = 0; };
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(resolve(Wanted::kDescription), snapshot);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("using the cached acme/tiny"));
  EXPECT_THAT(refusal(), HasSubstr("the connection to " + server.url() + " failed"));
}

TEST_F(Hub, OfflineAsksNobodyAndTakesAnotherToolsSnapshot) {
  settings.offline = true;
  EXPECT_THAT(refusal(), AllOf(HasSubstr("model.path = acme/tiny"), HasSubstr("HF_HUB_OFFLINE")));
  scratch.write(model / "refs/main", kCommit);
  scratch.write(model / "snapshots" / kCommit / "config.json", "{}");
  EXPECT_EQ(resolve(Wanted::kDescription), model / "snapshots" / kCommit);
  EXPECT_THAT(refusal(), HasSubstr("model.safetensors is not in the cache"));
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST(HubNames, UrlsEscapeAllButLettersDigitsAndChosenSlashes) {
  EXPECT_EQ(hub::url_encoded("refs/pr/1", /*keep_slashes=*/false), "refs%2Fpr%2F1");
  EXPECT_EQ(hub::url_encoded("/a b//é?#%_-.", /*keep_slashes=*/true), "/a%20b//%C3%A9%3F%23%25_-.");
}

TEST_F(Hub, OfManyCallersOneDownloads) {
  std::array<std::future<fs::path>, 8> ranks;
  for (auto& rank : ranks) rank = std::async(std::launch::async, [&] { return resolve(); });
  for (auto& rank : ranks) EXPECT_EQ(content(rank.get() / kWeights), files.at(kWeights));
  EXPECT_EQ(ranges().size(), 1);
  const auto asks_about_weights = [](const Request& r) { return r.path.ends_with(kWeights); };
  EXPECT_EQ(std::ranges::count_if(server.take_requests(), asks_about_weights), 2);
}

TEST_F(Hub, WaitsForAnotherToolThatDownloadsTheSameBlob) {
  resolve(Wanted::kDescription);
  const std::string blob = blob_of(kWeights);
  std::future<fs::path> waiter;
  {
    FileLock lock(settings.cache / ".locks/models--acme--tiny" / (blob + ".lock"),
                  FileLock::Cleanup::kKeep);
    ASSERT_EQ(lock.try_lock(), FileLock::State::kHeld);
    waiter = std::async(std::launch::async, [&] { return resolve(); });
    EXPECT_EQ(waiter.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    scratch.write(model / "blobs" / blob, files.at(kWeights));
  }
  EXPECT_EQ(content(waiter.get() / kWeights), files[kWeights]);
  EXPECT_THAT(ranges(), IsEmpty());
}

TEST_F(Hub, TheTokenGoesToTheEndpointAlone) {
  settings.token = kToken;
  resolve();
  for (Request& request : server.take_requests())
    EXPECT_EQ(request.headers["Authorization"], "Bearer " + kToken) << request.path;
  const std::vector<Request> elsewhere = store.take_requests();
  ASSERT_EQ(elsewhere.size(), 1);
  EXPECT_FALSE(elsewhere[0].headers.contains("Authorization"));
}

// A proxy is handed the requests for every host, so one mock can stand for several.
TEST_F(Hub, TheTokenFollowsNoRedirectToAnotherHostOrBackFromOne) {
  MockServer proxy([](const Request& request) -> Reply {
    if (request.path.ends_with("/main")) return {302, {{"Location", "http://HUB.invalid:80/same"}}};
    if (request.path.ends_with("/same")) return {302, {{"Location", "//cdn.hub.invalid/away"}}};
    if (request.path.ends_with("/away")) return {302, {{"Location", "http://hub.invalid/back"}}};
    return {404};
  });
  set_variable("http_proxy", proxy.url());
  set_variable("no_proxy", "unused.invalid");
  settings.endpoint = "http://hub.invalid";
  settings.token = kToken;
  EXPECT_THAT(refusal(), HasSubstr("status 404"));
  std::vector<bool> had_token;
  for (const Request& request : proxy.take_requests())
    had_token.push_back(request.headers.contains("Authorization"));
  EXPECT_THAT(had_token, ElementsAre(true, true, false, false));
}

TEST_F(Hub, ASavedTokenIsNotReadForAnEndpointWithoutEncryption) {
  scratch.write("home/.cache/huggingface/token", kToken);
  const auto token_for = [&](const char* endpoint) {
    set_variable("HF_ENDPOINT", endpoint);
    return hub::Settings::from_environment().token;
  };
  for (const char* endpoint : {"HTTPS://hub.invalid", "http://localhost:8/hf", "http://127.0.0.1"})
    EXPECT_EQ(token_for(endpoint), kToken) << endpoint;
  for (const char* endpoint : {"http://hub.invalid/https://", "http://127.0.0.1.hub.invalid"})
    EXPECT_EQ(token_for(endpoint), "") << endpoint;
  set_variable("HF_TOKEN", "given");
  EXPECT_EQ(token_for("http://hub.invalid"), "given");
}

TEST_F(Hub, NoMessageRepeatsTheToken) {
  settings.token = kToken;
  for (const int status : {200, 400, 401, 500}) {
    tamper = [&](const Request&, Reply& reply) {
      reply = {status, {{"X-Error-Message", kToken}}, '"' + kToken};
    };
    EXPECT_THAT(refusal(), AllOf(HasSubstr("model.path"), Not(HasSubstr(kToken))));
  }
  set_variable("HF_TOKEN", kToken + "\nMore: words");
  EXPECT_EQ(rejection(hub::Settings::from_environment),
            "HF_TOKEN must hold a token alone, on one line");
}

TEST_F(Hub, FollowsRedirectsOnlyToHttpAndNotForEver) {
  const fs::path local = scratch.write("local.json", "{}");
  tamper = [&](const Request&, Reply& reply) {
    reply = {302, {{"Location", "file://" + hub::url_encoded(local.string(), true)}}};
  };
  EXPECT_THAT(refusal(), HasSubstr("something other than HTTP"));
  tamper = [](const Request&, Reply& reply) { reply = {302, {{"Location", "/api/again"}}}; };
  EXPECT_THAT(refusal(), HasSubstr("redirects more than"));
}

TEST_F(Hub, NamesFromTheServerCannotLeadOutOfTheCache) {
  commit = "../../../out";
  EXPECT_THAT(refusal(), HasSubstr("does not name a commit"));
  commit = kCommit;
  files["additional_chat_templates/../../../../../out.jinja"] = "x";
  tamper = [](const Request&, Reply& reply) { reply.headers["X-Linked-Etag"] = "../../../out"; };
  EXPECT_EQ(content(resolve() / kWeights), files[kWeights]);
  const std::map<std::string, std::string> usual = files;
  for (const std::string& shard : std::vector<std::string>{
           "../../../../out.safetensors", scratch / "out.safetensors", "pytorch_model.bin"}) {
    fs::remove_all(model);
    files = usual;
    use_shards({shard});
    EXPECT_THAT(refusal(), HasSubstr("not a safetensors file beside it")) << shard;
  }
  for (const std::string& name : files_in(scratch / "."))
    EXPECT_TRUE(name.starts_with("cache/") || name == "to be summed") << name;
}

TEST_F(Hub, AFolderIsItselfAndAMistypedOneReachesNoServer) {
  const fs::path file = scratch.write("folder/config.json", "{}");
  EXPECT_EQ(resolve(Wanted::kWeights, file.parent_path()), file.parent_path());
  EXPECT_THAT(refusal(file), HasSubstr("is not a folder"));
  EXPECT_THAT(refusal(""), HasSubstr("model.path is missing"));
  for (const char* name : {"./x", "../x", "/x", "~/x", "x", "a/b/c", "a/b/", "tests/absent",
                           "a/b c", "a--b/c", "a/b@", "a/b@../../x", "a/b@/x"})
    EXPECT_THAT(refusal(name), HasSubstr(fmt::format("model.path: no such folder: {};", name)));
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(Hub, SaysWhyAModelCannotBeHad) {
  EXPECT_THAT(refusal("acme/other"), AllOf(HasSubstr("no such model"), HasSubstr("set HF_TOKEN")));
  tamper = [](const Request&, Reply& reply) {
    reply = {404, {{"X-Error-Code", "RevisionNotFound"}}};
  };
  EXPECT_THAT(refusal("acme/tiny@v9"), HasSubstr("no revision v9"));
  tamper = [](const Request& request, Reply& reply) {
    if (!is_listing(request)) reply = {403, {{"X-Error-Code", "GatedRepo"}}};
  };
  EXPECT_THAT(refusal(), AllOf(HasSubstr("is gated"), HasSubstr("HF_TOKEN")));
  files.erase(kWeights);
  EXPECT_THAT(refusal(), HasSubstr("has no safetensors"));
  settings.endpoint = "127.0.0.1";
  EXPECT_THAT(refusal(), HasSubstr("HF_ENDPOINT must be a URL"));
}

TEST_F(Hub, SaysWhenTheCacheHasNoRoomOrCannotBeWritten) {
  tamper = [](const Request& request, Reply& reply) {
    if (request.path.ends_with(kWeights)) reply.headers["X-Linked-Size"] = "70000000000000";
  };
  if (fs::space(scratch / ".").available < 70'000'000'000'000) {
    EXPECT_THAT(refusal(), AllOf(HasSubstr("the disk is too full"), HasSubstr("HF_HOME")));
  }
  settings.cache = scratch.write("file", "");
  EXPECT_THAT(refusal(), HasSubstr("set HF_HOME to another folder"));
}

TEST_F(Hub, TheEnvironmentChoosesTheCacheTheTokenAndTheEndpoint) {
  const auto read = hub::Settings::from_environment;
  EXPECT_EQ(read().cache, scratch / "home/.cache/huggingface/hub");
  set_variable("XDG_CACHE_HOME", scratch / "xdg");
  EXPECT_EQ(read().cache, scratch / "xdg/huggingface/hub");
  set_variable("HF_HOME", "~/hf");
  EXPECT_EQ(read().cache, scratch / "home/hf/hub");
  set_variable("HF_HUB_CACHE", settings.cache);
  scratch.write("home/hf/token", "\xEF\xBB\xBFsaved\r\n");
  EXPECT_EQ(read().token, "saved");
  set_variable("HF_TOKEN", " given\n");
  EXPECT_EQ(read().token, "given");
  set_variable("HF_ENDPOINT", server.url() + "/");
  set_variable("HF_HUB_OFFLINE", "0");
  EXPECT_EQ(hub::resolve("acme/tiny", "key", Wanted::kDescription), model / "snapshots" / kCommit);
  set_variable("HF_HUB_OFFLINE", "True");
  EXPECT_TRUE(read().offline);
}

}  // namespace
}  // namespace switchyard::test::mock_hub
