// What all entry points share: one lock, the journal, refusals, and tables of handles.
#pragma once

#include <fmt/format.h>

#include <bit>
#include <map>
#include <mutex>
#include <stdexcept>

#include "tests/cuda/stand_in/stand_in.h"

namespace switchyard::stand_in {

// The one object of its type. LibTorch calls in before main() and after it, so this is made on
// first use and never destroyed.
template <typename State>
State& the() {
  static State& state = *new State();
  return state;
}

struct Refusal : std::runtime_error {
  using runtime_error::runtime_error;
};

template <typename... Args>
void demand(bool condition, fmt::format_string<Args...> reason, Args&&... args) {
  if (!condition) throw Refusal(fmt::format(reason, std::forward<Args>(args)...));
}

void note_refusal(const char* function, const Refusal& refusal);

// Runs the body of an entry point. The status is `refused` if it throws a Refusal, and otherwise
// what it returns, or else success, which is zero in every library.
template <typename Status, typename Body>
Status serve(const char* function, Status refused, const Body& body) {
  const std::scoped_lock lock(the<std::mutex>());
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return Status{};
    } else {
      return body();
    }
  } catch (const Refusal& refusal) {
    note_refusal(function, refusal);
    return refused;
  }
}

// Objects behind opaque handles. No handle is given out twice, so a dead one is always noticed.
template <typename Handle, typename Object>
class Handles {
 public:
  Handle add(Object object) {
    objects_.emplace(++last_, std::move(object));
    return std::bit_cast<Handle>(last_);
  }

  Object& operator[](Handle handle) {
    const auto found = objects_.find(std::bit_cast<uintptr_t>(handle));
    demand(found != objects_.end(), "the {} was never created, or has been destroyed",
           Object::kName);
    return found->second;
  }

  void remove(Handle handle) {
    (*this)[handle];
    objects_.erase(std::bit_cast<uintptr_t>(handle));
  }

 private:
  uintptr_t last_ = 0xFF;  // CUDA gives meanings to the lowest handles.
  std::map<uintptr_t, Object> objects_;
};

}  // namespace switchyard::stand_in
