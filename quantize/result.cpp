#include "quantize/result.h"

#include "base/error.h"
#include "base/log.h"
#include "base/storage/mappings.h"
#include "quantize/measure.h"
#include "quantize/result_report.h"
#include "quantize/tuning/closed_forms.h"

namespace switchyard::quantize {
namespace {

struct Candidate {
  std::string name;
  QuantizedReader quantized;
};

// From the plainest on. The last is what the finished steps hold.
std::vector<Candidate> list_candidates(const Task& task, const Store& store) {
  std::vector<Candidate> all{{"rtn", rounded_to_nearest(task, store)}};
  if (!task.layout.schemes.empty()) {
    if (task.plan.searches) all.push_back({"opt_rtn", rounded_without_tuning(task, store)});
    if (task.plan.iters > 0 || task.calibration.model_iters > 0) all.push_back({"tuned"});
  }
  all.back().quantized = store.reader(task.layout);
  return all;
}

// The weights as a reader of the files will get them. `format` and `model` must outlive the result.
WeightReader as_stored_by(const Format& format, const Rounded& model) {
  return [&format, &model](const FileTensor& tensor) {
    const Tensor meant = model.layout.schemes.contains(tensor.name)
                             ? model.quantized(tensor).dequantize()
                             : model.floats(tensor);
    return format.as_read_back(model, tensor, meant);
  };
}

void verify_files(const Format& format, const Rounded& model, const WeightReader& read_back) {
  const WeightReader measured = as_stored_by(format, model);
  for (const FileTensor& tensor : model.layout.tensors) {
    TORCH_CHECK(read_back(tensor).to(at::kFloat).equal(measured(tensor)),
                "the file that was written gives ", tensor.name,
                " other values than those that were measured");
  }
}

// Gives `model` the best candidate's weights, and returns the report's scores.
Json choose_best(const Task& task, const Store& store, const FormatId& id, const Format& format,
                 Rounded& model) {
  const Measurer measurer(task, store.input_ranges(task.layout));
  Layout served = task.layout;
  served.config = format.as_run(served.config);
  const bool is_fake = id.is_fake();  // Its files cannot ask for inputs to be rounded.
  const WeightReader weights = as_stored_by(format, model);

  Json scores = {{"held_out", task.calibration.measures_unseen_text},
                 {"float", measurer.float_score()}};
  const std::vector<Candidate> candidates = list_candidates(task, store);
  const Candidate* best = nullptr;
  double least = INFINITY;
  for (const Candidate& candidate : candidates) {
    model.quantized = candidate.quantized;
    scores[candidate.name] = measurer.score(served, weights, !is_fake);
    if (const double kl = scores[candidate.name]["kl"]; kl < least) {
      least = kl;
      best = &candidate;
    }
  }
  if (best == nullptr) {
    reject(
        "the model's outputs are not finite, however it is rounded; check the float model with "
        "`switchyard eval`, or choose another {}scheme",
        task.plan.prefix);
  }
  if (best != &candidates.back()) {
    log::info("keeping {}, whose KL of {:.3g} is no worse than {}'s", best->name, least,
              candidates.back().name);
    if (scores.contains("tuned")) scores["discarded"] = Json(scores["tuned"]);
  }
  model.quantized = best->quantized;
  scores["tuned"] = Json(scores[best->name]);
  scores["kept"] = best->name;
  scores["kl"] = least;
  const auto rounds_inputs = [](const auto& entry) { return entry.second.inputs.has_value(); };
  if (is_fake && std::ranges::any_of(task.layout.schemes, rounds_inputs))
    scores["with_rounded_inputs"] = measurer.score(served, weights, true);
  return scores;
}

Json write_and_publish(const Format& format, const Rounded& model, const Output& output,
                       Json report, bool compares_values) {
  const log::Stopwatch watch;
  StagedFolder staged(output.destination.folder, output.destination.key);
  const fs::path last = format.write(model, staged.path());
  report["seconds"] = report["seconds"].get<double>() + watch.seconds();
  require_unchanged_inputs();  // That would otherwise pass for a fault of the writer.
  {
    // Opening the files checks their names and shapes.
    const WeightReader read_back = format.read_back(model.layout, staged.path());
    if (compares_values) verify_files(format, model, read_back);
  }
  report.update(describe_files(output.format, format, model, staged.path()));
  write_json(staged.path() / kReportFile, report);
  require_unchanged_inputs();
  output.publish(staged, last);
  return report;
}

}  // namespace

Json publish_best(const Task& task, const FloatModel& float_model, const Store& store,
                  const Output& output, Json report) {
  const std::unique_ptr<Format> format = make_format(output.format, task.plan.prefix);
  Rounded model{task.layout, float_model.tokenizer_files, float_model.dtype, float_model.floats,
                {},          float_model.carried};
  report.update(choose_best(task, store, output.format, *format, model));
  return write_and_publish(*format, model, output, std::move(report), /*compares_values=*/true);
}

Json publish_unmeasured(const Rounded& model, const Output& output, const std::string& prefix,
                        Json report) {
  // No rounded weight is kept, so comparing the files would round the whole model again.
  return write_and_publish(*make_format(output.format, prefix), model, output, std::move(report),
                           /*compares_values=*/false);
}

}  // namespace switchyard::quantize
