// Counting what runs, as a profiler sees it.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <functional>

namespace switchyard::test {

// The calls of operators, and of collectives, that `action` makes on this thread and that `counts`.
inline int count_calls(const std::function<bool(const at::RecordFunction&)>& counts,
                       const std::function<void()>& action) {
  static std::function<void(const at::RecordFunction&)> note;
  int count = 0;
  note = [&](const at::RecordFunction& call) { count += counts(call) ? 1 : 0; };
  const auto start = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    note(call);
    return nullptr;
  };
  const auto stop = c10::make_scope_exit(
      [handle = at::addThreadLocalCallback(at::RecordFunctionCallback(start).needsInputs(true))] {
        at::removeCallback(handle);
      });
  action();
  return count;
}

inline int count_calls(std::string_view name, const std::function<void()>& action) {
  return count_calls([&](const at::RecordFunction& call) { return call.name() == name; }, action);
}

}  // namespace switchyard::test
