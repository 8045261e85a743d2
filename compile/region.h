// Compiled regions: ordinary LibTorch code, traced once and replayed with fused kernels.
//
//   Region swiglu("swiglu", [](const Tensors& in) { return Tensors{at::silu(in[0]) * in[1]}; });
//   mark_dynamic(a, 0);
//   mark_dynamic(b, 0);
//   Tensor y = swiglu({a, b})[0];
//
// The code may read its arguments and its module's parameters and Attrs, and nothing else that
// changes: any other C++ value is baked into the graph. A region is for one thread at a time.
#pragma once

#include <array>
#include <functional>

#include "base/json.h"
#include "compile/guards.h"

namespace switchyard::compile {

struct RegionOptions {
  bool enable = true;
  int64_t recompile_limit = 8;  // Calls that would need more graphs than this run eagerly.
  // Tensors that the code reaches by itself, such as a torch::nn::Module's parameters().
  Tensors captures;
};

struct RegionReport {
  std::string name;
  int64_t calls = 0;
  int64_t traces = 0;
  int64_t fallbacks = 0;  // Calls that ran eagerly, or without generated kernels.
  int64_t kernels = 0;    // In the latest trace.
  std::vector<std::string> recompiles;
  std::optional<std::pair<int64_t, int64_t>> rows;  // The range of a call's largest dynamic size.
};

Json to_json(const std::vector<RegionReport>& reports);

class Region {
 public:
  Region(const std::string& name, std::function<Tensors(const Tensors&)> function,
         RegionOptions options = {});

  // All modules of one structure share the region's graphs.
  template <std::derived_from<nn::Module> M>
  Region(const std::string& name, Tensors (M::*method)(const Tensors&) const,
         RegionOptions options = {})
      : Region(name, std::move(options), [method](nn::Module& module, const Tensors& arguments) {
          return (dynamic_cast<const M&>(module).*method)(arguments);
        }) {}

  Tensors operator()(const Tensors& arguments);
  Tensors operator()(nn::Module& module, const Tensors& arguments);

  // One entry for calls with gradients and one, NAME/eval, for calls without; none if unused.
  std::vector<RegionReport> reports() const;

 private:
  using Body = std::function<Tensors(nn::Module&, const Tensors&)>;
  struct Entry;
  struct Cache {
    RegionReport report;
    std::vector<std::shared_ptr<const Entry>> entries;
    std::vector<std::string> warned;
  };

  Region(const std::string& name, RegionOptions options, Body body);

  std::shared_ptr<const Entry> select(Cache& cache, nn::Module& module, const CallInputs& inputs,
                                      std::vector<int64_t>& symbols);
  std::shared_ptr<const Entry> compile(Cache& cache, nn::Module& module, const CallInputs& inputs);
  JointGraph trace(Guards& guards, nn::Module& module, const CallInputs& inputs) const;

  RegionOptions options_;
  Body body_;
  std::array<Cache, 2> caches_;  // With gradients, and without.
};

}  // namespace switchyard::compile
