#include "quantize/measure.h"

#include "models/inference.h"

namespace switchyard::quantize {
namespace {

struct Contender {
  Contender(const Task& task, bool is_rounded)
      : bench(task.layout, task.plan.seqlen, {.device = task.device, .rounds_inputs = is_rounded}) {
  }

  Workbench bench;
  Tensors x_BSD;  // For each batch.
  double loss = 0;
  double kl = 0;
  double rerouted = 0;
};

using Contenders = std::array<Contender*, 3>;  // The float model is the first.

void run_block(const Contenders& all, int64_t layer, size_t batch) {
  Tensor float_choice_TK;
  for (Contender* each : all) {
    const models::BlockOutput out = each->bench.run(layer, each->x_BSD[batch]);
    each->x_BSD[batch] = out.x_BSD;
    const models::Router* router = each->bench.model().blocks()[layer]->router();
    if (router == nullptr) continue;
    const Tensor choice_TK =
        std::get<0>(router->inspect(out.router_input_BSD.flatten(0, 1)).choice_TK.sort(1));
    if (each == all[0]) float_choice_TK = choice_TK;
    each->rerouted += (choice_TK != float_choice_TK).any(1).sum().item<double>();
  }
}

void run_head(const Contenders& all, size_t batch, const Tensor& labels_BS) {
  const int64_t chunk = tokens_per_chunk(all[0]->bench.model().config());
  for (int64_t first = 0; first < labels_BS.numel(); first += chunk) {
    const auto own = [&](const Tensor& x) {
      return x.flatten(0, 1).slice(0, first, first + chunk);
    };
    Tensor log_p_TV;
    for (Contender* each : all) {
      const Tensor log_q_TV =
          each->bench.model().logits(own(each->x_BSD[batch]).unsqueeze(0))[0].log_softmax(1);
      each->loss -= log_q_TV.gather(1, own(labels_BS).unsqueeze(1)).sum(at::kDouble).item<double>();
      if (each == all[0]) {
        log_p_TV = log_q_TV;
      } else {
        each->kl += (log_p_TV.exp() * (log_p_TV - log_q_TV)).sum(1).sum(at::kDouble).item<double>();
      }
    }
  }
}

}  // namespace

void verify(const Format& format, const Rounded& model, const WeightReader& read_back) {
  for (const FileTensor& tensor : model.layout.tensors) {
    const Tensor meant = model.layout.schemes.contains(tensor.name)
                             ? model.quantized(tensor).dequantize()
                             : model.floats(tensor);
    const Tensor stored = meant.to(format.stored_type(model, tensor)).to(at::kFloat);
    TORCH_CHECK(read_back(tensor).to(at::kFloat).equal(stored), "the file that was written gives ",
                tensor.name, " other values than it was tuned to");
  }
}

Json measure(const Task& task, const WeightReader& tuned, const NamedTensors& input_ranges) {
  const at::NoGradGuard no_grad;
  constexpr int64_t kTokensPerBatch = 4096;
  const std::span windows(task.calibration.measuring_windows);
  const size_t size = std::max<int64_t>(kTokensPerBatch / task.plan.seqlen, 1);
  std::vector<data::Batch> batches;
  for (size_t first = 0; first < windows.size(); first += size) {
    batches.push_back(task.calibration.measuring.batch(
        windows.subspan(first, std::min(size, windows.size() - first)), task.device));
  }

  Contender original(task, false);
  Contender nearest(task, true);
  Contender result(task, true);
  const Contenders all{&original, &nearest, &result};
  for (Contender* each : all) each->bench.set_input_ranges(input_ranges);
  Quantizers quantizers(task.layout, {.region = {.enable = false}});
  for (int64_t part = kEmbeddingPart; part <= original.bench.head_part(); ++part) {
    const Tensors floats = original.bench.read(part, task.floats);
    nn::ScopedBinding binding;
    original.bench.bind(binding, part, floats);
    nearest.bench.bind(binding, part,
                       WeightSet(task.layout, quantizers, nearest.bench, part, floats).values());
    result.bench.bind(binding, part, result.bench.read(part, tuned));
    for (size_t i = 0; i < batches.size(); ++i) {
      if (part == kEmbeddingPart) {
        for (Contender* each : all) each->x_BSD.push_back(each->bench.embed(batches[i].inputs_BS));
      } else if (part < original.bench.head_part()) {
        run_block(all, part, i);
      } else {
        run_head(all, i, batches[i].labels_BS);
      }
    }
  }

  const int64_t tokens = std::ssize(windows) * task.plan.seqlen;
  const auto score = [&](const Contender& each) {
    const auto count = static_cast<double>(tokens);
    Json json = models::Score{tokens, each.loss / count}.to_json();
    if (&each == &original) return json;
    json["kl"] = each.kl / count;
    if (const int64_t layers = task.layout.config.num_expert_layers(); layers > 0)
      json["rerouted"] = each.rerouted / count / static_cast<double>(layers);
    return json;
  };
  return {{"float", score(original)}, {"rtn", score(nearest)}, {"tuned", score(result)}};
}

}  // namespace switchyard::quantize
