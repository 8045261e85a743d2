#include "tests/hub/mock_server.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <sstream>
#include <system_error>
#include <utility>

namespace switchyard::test {

MockServer::MockServer(std::function<Reply(const Request&)> answer)
    : answer_(std::move(answer)), listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* any = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(listener_, any, size) != 0 || listen(listener_, 64) != 0 ||
      getsockname(listener_, any, &size) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot listen on 127.0.0.1");
  port_ = ntohs(address.sin_port);
  thread_ = std::thread([this] {
    for (;;) {
      const int connection = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
      if (connection < 0) return;
      serve(connection);
      ::close(connection);
    }
  });
}

MockServer::~MockServer() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  ::close(listener_);
}

std::string MockServer::url() const { return fmt::format("http://127.0.0.1:{}", port_); }

std::vector<MockServer::Request> MockServer::take_requests() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::serve(int connection) {
  std::string text;
  while (!text.ends_with("\r\n\r\n")) {
    std::array<char, 4096> piece{};
    const ssize_t size = recv(connection, piece.data(), piece.size(), 0);
    if (size <= 0) return;
    text.append(piece.data(), size);
  }
  std::erase(text, '\r');
  std::istringstream lines(text);
  Request request;
  lines >> request.method >> request.path;
  for (std::string line; std::getline(lines, line);) {
    if (const size_t colon = line.find(": "); colon != std::string::npos)
      request.headers[line.substr(0, colon)] = line.substr(colon + 2);
  }
  const std::scoped_lock lock(mutex_);
  requests_.push_back(request);
  Reply reply = answer_(request);
  if (reply.has_length) reply.headers["Content-Length"] = std::to_string(reply.body.size());
  text = fmt::format("HTTP/1.1 {} Mock\r\nConnection: close\r\n", reply.status);
  for (const auto& [name, value] : reply.headers) text += fmt::format("{}: {}\r\n", name, value);
  text += "\r\n";
  if (request.method != "HEAD") text += reply.body.substr(0, reply.hang_up_after);
  send(connection, text.data(), text.size(), MSG_NOSIGNAL);
}

}  // namespace switchyard::test
