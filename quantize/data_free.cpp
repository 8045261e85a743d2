#include "quantize/data_free.h"

#include <ATen/Parallel.h>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "base/storage/folder_lock.h"
#include "quantize/preflight.h"
#include "quantize/result.h"
#include "quantize/tuning/closed_forms.h"

namespace switchyard::quantize {

void require_data_free(const Plan& plan, const Layout& layout) {
  require(!plan.budget, "{0}dataset is missing; {0}options needs some text to choose among them",
          plan.prefix);
  for (const auto& [name, scheme] : layout.schemes) {
    require(!scheme.has_input_scale(),
            "{}dataset is missing; {} needs some text to calibrate the scale of its inputs on",
            plan.prefix, scheme.name());
  }
  require(layout.schemes.empty() || (plan.iters == 0 && plan.model_iters == 0),
          "{0}dataset is missing; give some text to tune on, or round without any by {0}recipe rtn "
          "or opt_rtn",
          plan.prefix);
}

Json quantize_without_data(const FloatModel& float_model, const Plan& plan, const Layout& layout,
                           const Destination& destination, at::Device device) {
  const log::Stopwatch watch;
  const fs::path unfinished = Store::within(destination.folder);
  const bool was_interrupted = fs::exists(unfinished);
  FolderLock lock(unfinished, destination.key);
  require_one_layout(plan, layout, float_model);
  const bool searches = plan.searches && !layout.schemes.empty();
  Json report = {{"settings", describe(float_model.fingerprint, plan)},
                 {"kept", searches ? "opt_rtn" : "rtn"}};
  std::vector<PendingOutput> outputs =
      claim_outputs(plan, destination, report["settings"], was_interrupted);
  check_weights(plan, layout, float_model);
  if (was_interrupted) {
    Store::prepare(unfinished, report["settings"], plan.prefix, destination.overwrites);
    Store::clear(unfinished);
    lock.adopt_folder();
  }
  if (!environment("OMP_NUM_THREADS")) at::set_num_threads(available_cores());

  warn_of_layout(plan, layout);
  const Rounded model{layout,
                      float_model.tokenizer_files,
                      float_model.dtype,
                      float_model.floats,
                      rounded_without_data(plan, layout, float_model.floats, device),
                      float_model.carried};
  for (auto& [output, own_report] : outputs) {
    report["seconds"] = watch.seconds();
    if (!own_report) own_report = publish_unmeasured(model, output, plan.prefix, report);
    log::info("saved {} in {}: {} bytes", output.destination.folder.string(),
              log::as_clock(watch.seconds()), log::with_commas(own_report->at("file_bytes")));
  }
  return outputs[0].report.value_or(report);
}

}  // namespace switchyard::quantize
