// Compiles a module of your own. One trace serves every number of rows and every temperature.
#include "compile/region.h"

using namespace switchyard;
using compile::Tensors;

struct Scorer : nn::Module {
  nn::Parameter& weight = add_parameter("weight", at::randn({8, 64}).requires_grad_());
  nn::Attr<double>& temperature = add_attr("temperature", 1.0).dynamic();

  Tensors forward(const Tensors& in) const {
    const at::Tensor hidden = at::gelu(at::layer_norm(in[0], {64}));
    return {(at::linear(hidden, *weight) / *temperature).log_softmax(-1)};
  }
};

int main() {  // NOLINT(bugprone-exception-escape)
  Scorer scorer;
  compile::Region region("scorer", &Scorer::forward, {.verify = true});  // Checks against eager.
  for (const int64_t rows : {17, 0, 1, 4096}) {
    const at::Tensor x = at::randn({rows, 64});
    compile::mark_dynamic(x, 0);
    region(scorer, {x})[0].select(1, 0).sum().backward();
    scorer.temperature.set(*scorer.temperature * 0.9);
  }
  const compile::RegionReport report = region.reports()[0];
  std::printf("calls: %ld, traces: %ld, fallbacks: %ld\n", report.calls, report.traces,
              report.fallbacks);
}
