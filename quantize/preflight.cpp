#include "quantize/preflight.h"

#include "base/error.h"
#include "base/hash.h"
#include "formats/mapped_tensor.h"
#include "quantize/tuning/model_tuner.h"

namespace switchyard::quantize {

std::vector<PendingOutput> claim_outputs(const Plan& plan, const Destination& destination,
                                         const Json& settings, bool was_interrupted) {
  std::vector<PendingOutput> all;
  for (const Output& output : Output::all_of(plan, destination)) {
    StagedFolder::discard_unfinished(output.destination.folder);
    const bool may_keep = was_interrupted && !destination.overwrites;
    all.push_back({output, may_keep ? output.finished_report(settings) : std::nullopt});
    if (!all.back().report) output.require_room(plan.prefix);
  }
  return all;
}

uint64_t check_weights(const Plan& plan, const Layout& layout, const FloatModel& float_model) {
  uint64_t hash = 0;
  const Rounded model{layout, float_model.tokenizer_files, float_model.dtype};
  for (const FileTensor& tensor : layout.tensors) {
    const Tensor weight = float_model.floats(tensor).cpu().contiguous();
    hash = hash_bytes(formats::bytes_of(weight), hash);
    const bool is_usual = weight.is_floating_point() && weight.element_size() > 1;
    const auto [lowest, highest] = (is_usual ? weight : weight.to(at::kFloat)).aminmax();
    const Tensor largest = at::maximum(-lowest, highest).to(at::kFloat);
    require(largest.isfinite().item<bool>(), "the model's {} holds a NaN or an infinity",
            tensor.name);
    for (const FormatId& id : plan.all_formats()) {
      const at::ScalarType type = make_format(id, plan.prefix)->stored_type(model, tensor);
      require(largest.to(type).isfinite().item<bool>(),
              "{}format {} stores {} as {}, which cannot hold {}", plan.prefix, id.name(),
              tensor.name, c10::getDtypeNames(type).first, largest.item<double>());
    }
  }
  return hash;
}

void require_one_layout(const Plan& plan, const Layout& layout, const FloatModel& float_model) {
  for (const FormatId& id : plan.other_formats) {
    if (id.is_fake()) continue;
    Plan alone = plan;
    alone.format = id;
    const MaybeScheme own = make_format(id, plan.prefix)->own_scheme();
    require(
        own.value_or(plan.scheme) == plan.scheme &&
            choose_layout(alone, float_model.config, float_model.tokenizer_files).schemes ==
                layout.schemes,
        "{}format {} and {} round this model differently, so one tuning cannot serve both; give "
        "each a command of its own",
        plan.prefix, plan.format.name(), id.name());
  }
}

void require_memory_to_tune_model(const Task& task, int64_t memory, int64_t sharers) {
  if (task.calibration.model_iters == 0 || task.layout.schemes.empty()) return;
  const double needed = bytes_to_tune_model(task) / static_cast<double>(sharers);
  const auto present = static_cast<double>(memory);
  require(needed <= 0.8 * present,
          "tuning the whole model would take {1:.1f} GiB on each rank, of {2:.1f}; use {0}recipe "
          "default without {0}model_iters, or more ranks, which share out the experts",
          task.plan.prefix, needed / 0x1p30, present / 0x1p30);
}

}  // namespace switchyard::quantize
