#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace switchyard::test {

// Serves HTTP on a free port of 127.0.0.1, one request at a time.
class MockServer {
 public:
  using Headers = std::map<std::string, std::string>;

  struct Request {
    std::string method;
    std::string path;
    Headers headers;
  };

  struct Reply {
    int status = 200;
    Headers headers;
    std::string body;
    size_t hang_up_after = std::string::npos;  // Bytes of the body.
    bool has_length = true;
  };

  explicit MockServer(std::function<Reply(const Request&)> answer);
  MockServer(const MockServer&) = delete;
  MockServer& operator=(const MockServer&) = delete;
  ~MockServer();

  std::string url() const;
  std::vector<Request> take_requests();  // Those since the last call.

 private:
  void serve(int connection);

  std::function<Reply(const Request&)> answer_;
  int listener_;
  int port_ = 0;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace switchyard::test
