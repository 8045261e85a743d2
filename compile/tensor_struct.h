// Named structs at a region's edge. Any plain struct whose members are all tensors will do:
//
//   struct Normed { Tensor y; Tensor scale; };
//   TypedRegion norm("norm", &MyModule::normalize);  // Normed normalize(const Inputs&) const
//   const Tensor scale = norm(module, {.x = x}).scale;
#pragma once

#include "compile/region.h"

namespace switchyard::compile {

template <typename Struct>
inline constexpr size_t kTensorCount = sizeof(Struct) / sizeof(Tensor);
template <>
inline constexpr size_t kTensorCount<Tensor> = 1;

// The members in order, less any undefined ones at the end. A lone tensor counts as a struct of
// one.
template <typename Struct>
Tensors to_tensors(const Struct& value) {
  constexpr size_t kCount = kTensorCount<Struct>;
  Tensors all;
  if constexpr (std::is_same_v<Struct, Tensor>) {
    all = {value};
  } else if constexpr (kCount == 1) {
    const auto& [a] = value;
    all = {a};
  } else if constexpr (kCount == 2) {
    const auto& [a, b] = value;
    all = {a, b};
  } else if constexpr (kCount == 3) {
    const auto& [a, b, c] = value;
    all = {a, b, c};
  } else if constexpr (kCount == 4) {
    const auto& [a, b, c, d] = value;
    all = {a, b, c, d};
  } else if constexpr (kCount == 5) {
    const auto& [a, b, c, d, e] = value;
    all = {a, b, c, d, e};
  } else if constexpr (kCount == 6) {
    const auto& [a, b, c, d, e, f] = value;
    all = {a, b, c, d, e, f};
  } else {
    static_assert(kCount == 7, "a struct of more than seven tensors must cross as Tensors");
    const auto& [a, b, c, d, e, f, g] = value;
    all = {a, b, c, d, e, f, g};
  }
  while (!all.empty() && !all.back().defined()) all.pop_back();
  return all;
}

template <typename Struct>
Struct from_tensors(Tensors tensors) {
  tensors.resize(kTensorCount<Struct>);
  return [&]<size_t... Index>(std::index_sequence<Index...>) {
    return Struct{std::move(tensors[Index])...};
  }(std::make_index_sequence<kTensorCount<Struct>>());
}

// A Region that runs a module's method from one struct to another.
template <std::derived_from<nn::Module> M, typename In, typename Out>
class TypedRegion {
 public:
  TypedRegion(const std::string& name, Out (M::*method)(const In&) const,
              RegionOptions options = {})
      : region_(name, std::move(options), [method](nn::Module& module, const Tensors& arguments) {
          return to_tensors((static_cast<const M&>(module).*method)(from_tensors<In>(arguments)));
        }) {}

  Out operator()(M& module, const In& input) {
    return from_tensors<Out>(region_(module, to_tensors(input)));
  }

  bool is_cached(M& module, const In& input) const {
    return region_.is_cached(module, to_tensors(input));
  }
  std::vector<RegionReport> reports() const { return region_.reports(); }

 private:
  Region region_;
};

}  // namespace switchyard::compile
