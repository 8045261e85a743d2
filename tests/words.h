#pragma once

#include <string>
#include <vector>

namespace switchyard::test {

// A command, or some of its flags.
using Words = std::vector<std::string>;

inline Words operator+(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

}  // namespace switchyard::test
