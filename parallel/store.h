// LibTorch's TCPStore: the table of keys through which separately started processes meet.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <optional>
#include <string>

namespace c10d {
class Store;
}

namespace switchyard::parallel {

// Every call throws once the server has gone, and hangs while it is frozen: keep a Deadline.
class Store {
 public:
  // Serves at `host` if that is loopback, and otherwise on every interface. Rejects a port that
  // cannot be had, and names `setting` as the remedy.
  static Store serve(const std::string& host, int port, std::string_view setting);
  // Tries until the server is there, and calls `pause` between tries.
  static Store connect(const std::string& host, int port, const std::function<void()>& pause);

  Store(const Store&);
  Store& operator=(const Store&) = delete;
  ~Store();

  // This machine's address on the way to the server.
  const std::string& own_address() const { return own_address_; }
  c10::intrusive_ptr<c10d::Store> under(const std::string& prefix) const;

  void set(const std::string& key, const std::string& value) const;
  // Sets a key that has no value yet, and returns the value that it has then.
  std::string claim(const std::string& key, const std::string& value) const;
  std::optional<std::string> find(const std::string& key) const;
  int64_t add(const std::string& key, int64_t amount) const;

 private:
  Store(c10::intrusive_ptr<c10d::Store> store, std::string own_address);

  c10::intrusive_ptr<c10d::Store> store_;
  std::string own_address_;
};

// Whether this is "localhost" or a loopback address, and so means the same on no other machine.
bool is_loopback(std::string_view host);
// This machine's address on the way to `address`. It sends nothing.
std::string own_address_towards(const std::string& address);

}  // namespace switchyard::parallel
