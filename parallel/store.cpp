#include "parallel/store.h"

#include <c10/util/Logging.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/process.h"

namespace switchyard::parallel {
namespace {

struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  std::string text() {
    std::array<char, NI_MAXHOST> name{};
    getnameinfo(get(), size, name.data(), name.size(), nullptr, 0, NI_NUMERICHOST);
    return name.data();
  }
};

// IPv4 first: Gloo needs all ranks to use one family. A name that is unknown may yet appear.
std::vector<Address> resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list) != 0) return {};
  std::vector<Address> addresses;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    Address& address = addresses.emplace_back();
    std::memcpy(&address.storage, entry->ai_addr, address.size = entry->ai_addrlen);
  }
  freeaddrinfo(list);
  std::ranges::stable_partition(addresses, [](auto& a) { return a.storage.ss_family == AF_INET; });
  return addresses;
}

// Our end of a connection to `remote`, if one can be made within a second.
std::optional<std::string> reach(Address remote, int type) {
  const int descriptor = socket(remote.storage.ss_family, type | SOCK_CLOEXEC, 0);
  if (descriptor < 0) return std::nullopt;
  const timeval limit{.tv_sec = 1};
  setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  Address own;
  // TCP can connect a socket to itself when nobody listens on a local port.
  const bool reached = ::connect(descriptor, remote.get(), remote.size) == 0 &&
                       getsockname(descriptor, own.get(), &own.size) == 0 &&
                       std::memcmp(own.get(), remote.get(), own.size) != 0;
  close(descriptor);
  return reached ? std::optional(own.text()) : std::nullopt;
}

// A listening socket, or -1 with errno set.
int listen_at(Address address) {
  const int descriptor = socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0) return -1;
  const int yes = 1;
  const int no = 0;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
  if (bind(descriptor, address.get(), address.size) == 0 && listen(descriptor, SOMAXCONN) == 0) {
    return descriptor;
  }
  const int error = errno;
  close(descriptor);
  errno = error;
  return -1;
}

c10::intrusive_ptr<c10d::Store> open_store(const std::string& host, int port,
                                           std::optional<int> listener) {
  // LibTorch logs a stack trace for each lost connection, besides throwing.
  constexpr int kFatalOnly = 3;
  if (!environment("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = kFatalOnly;
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.isServer = listener.has_value();
  options.masterListenFd = listener;
  options.waitWorkers = false;
  options.useLibUV = false;  // Not every LibTorch has it.
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

}  // namespace

Store::Store(c10::intrusive_ptr<c10d::Store> store, std::string own_address)
    : store_(std::move(store)), own_address_(std::move(own_address)) {}
Store::Store(const Store&) = default;
Store::~Store() = default;

// TCPStore would bind every interface, so it gets a socket that is bound already.
Store Store::serve(const std::string& host, int port, std::string_view setting) {
  const bool loopback = is_loopback(host);
  std::vector<Address> own = resolve(loopback ? host : "127.0.0.1", port);
  require(!own.empty(), "{} is not an address", host);
  const std::string self = own[0].text();
  int listener = listen_at(resolve(loopback ? self : "::", port).at(0));
  if (listener < 0 && !loopback && errno != EADDRINUSE) {
    listener = listen_at(resolve("0.0.0.0", port).at(0));  // A machine without IPv6.
  }
  if (listener < 0) {
    const std::string cause = std::generic_category().message(errno);
    reject("cannot listen on port {}: {}; choose another with {}", port, cause, setting);
  }
  return {open_store(self, port, listener), self};
}

Store Store::connect(const std::string& host, int port, const std::function<void()>& pause) {
  for (;; pause()) {
    for (Address& address : resolve(host, port)) {
      if (auto own = reach(address, SOCK_STREAM)) {
        return {open_store(address.text(), port, std::nullopt), std::move(*own)};
      }
    }
  }
}

c10::intrusive_ptr<c10d::Store> Store::under(const std::string& prefix) const {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store_);
}

void Store::set(const std::string& key, const std::string& value) const { store_->set(key, value); }

std::string Store::claim(const std::string& key, const std::string& value) const {
  return store_->compareSet(key, std::string(), value);
}

std::optional<std::string> Store::find(const std::string& key) const {
  return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  return store_->add(key, amount);
}

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

std::string own_address_towards(const std::string& address) {
  const auto own = reach(resolve(address, 9).at(0), SOCK_DGRAM);  // Any port has the same route.
  if (!own) throw std::runtime_error("no route to " + address + "; set GLOO_SOCKET_IFNAME");
  return *own;
}

}  // namespace switchyard::parallel
