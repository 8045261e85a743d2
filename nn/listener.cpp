#include "nn/listener.h"

#include <utility>

namespace switchyard::nn {
namespace {
thread_local Listener* active = nullptr;
}

Listener* Listener::current() { return active; }

ScopedListener::ScopedListener(Listener* listener) : outer_(std::exchange(active, listener)) {}

ScopedListener::~ScopedListener() { active = outer_; }

}  // namespace switchyard::nn
