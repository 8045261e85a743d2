#include "quantize/result_report.h"

#include <c10/util/accumulate.h>

#include <charconv>

#include "base/log.h"
#include "formats/safetensors.h"
#include "quantize/autoround.h"

namespace switchyard::quantize {
namespace {

bool is_in_a_block(std::string_view name, const models::ModelConfig& config) {
  constexpr std::string_view kStart = "model.layers.";
  int64_t layer = config.num_layers;  // A layer for multi-token prediction is numbered so, too.
  if (name.starts_with(kStart))
    std::from_chars(name.data() + kStart.size(), name.data() + name.size(), layer);
  return layer < config.num_layers;
}

double bits_of_blocks_in(const fs::path& folder, const models::ModelConfig& config) {
  double bits = 0;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (file.extension() != ".safetensors") continue;
    for (const auto& [name, tensor] : formats::read_safetensors(file)) {
      if (is_in_a_block(name, config)) bits += 8 * static_cast<double>(tensor.nbytes());
    }
  }
  return bits;
}

// Over every matrix of the blocks, float or not. A packed folder holds more than its schemes say,
// such as the zero points of symmetric integers, so there the bits are counted in the files.
double bits_per_block_weight(bool is_packed, const Format& format, const Rounded& model,
                             const fs::path& folder) {
  double weights = 0;
  double matrix_bits = 0;
  double vector_bits = 0;
  for (const FileTensor& tensor : model.layout.tensors) {
    if (!is_in_a_block(tensor.name, model.layout.config)) continue;
    const auto size = static_cast<double>(c10::multiply_integers(tensor.sizes));
    const MaybeScheme scheme = scheme_of(model.layout, tensor);
    const double each =
        scheme ? scheme->weights.bits_per_weight(tensor.sizes[0], tensor.sizes[1])
               : 8 * static_cast<double>(at::elementSize(format.stored_type(model, tensor)));
    const bool is_matrix = tensor.sizes.size() > 1;
    (is_matrix ? matrix_bits : vector_bits) += size * each;
    if (is_matrix) weights += size;
  }
  if (is_packed) matrix_bits = bits_of_blocks_in(folder, model.layout.config) - vector_bits;
  return matrix_bits / weights;
}

std::string table_of_scores(const Json& report) {
  const std::string tokens =
      fmt::format("{} {} tokens", log::with_commas(report["float"]["tokens"]),
                  report["held_out"] ? "held-out" : "tuned-on");
  std::string table = fmt::format("{:<26}{:>12}{:>12}\n", tokens, "perplexity", "KL");
  const auto row = [&](const std::string& label, const char* key) {
    if (!report.contains(key)) return;
    // A figure that was not finite is null in a report that has been read from its file.
    const auto figure = [&](const char* name) {
      const Json value = report[key].value(name, Json(0.0));
      return value.is_number() ? value.get<double>() : NAN;
    };
    table += fmt::format("{:<26}{:>12.4f}{:>12.6f}\n", label, figure("perplexity"), figure("kl"));
  };
  row("float", "float");
  row("round-to-nearest", "rtn");
  row("searched scales", "opt_rtn");
  row("tuned, and discarded", "discarded");
  row(fmt::format("result, at {:.3g} bits", report.value("bits_per_weight", 0.0)), "tuned");
  row("were its inputs rounded", "with_rounded_inputs");
  return table;
}

}  // namespace

Json describe_files(const FormatId& id, const Format& format, const Rounded& model,
                    const fs::path& folder) {
  uintmax_t bytes = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) bytes += entry.file_size();
  }
  std::map<std::string, int64_t> counts;
  std::map<std::string, std::string> exceptions;
  for (const auto& [name, scheme] : model.layout.schemes) {
    ++counts[scheme.name()];
    if (scheme != model.layout.usual) exceptions[name] = scheme.name();
  }
  return {{"format", id.name()},
          {"file_bytes", bytes},
          {"bits_per_weight", bits_per_block_weight(id.is_packed_folder(), format, model, folder)},
          {"schemes", counts},
          {"exceptions", exceptions}};
}

std::string summarize(const Json& report) {
  const std::string scores =
      report.contains("float")
          ? table_of_scores(report)
          : fmt::format("The result has {:.3g} bits. With no dataset, its KL was not measured.\n",
                        report.value("bits_per_weight", 0.0));
  const bool is_fake = report.value("format", "") == FormatId{FormatKind::kFake}.name();
  return scores +
         fmt::format("The bits are the blocks' average. As {}, the files take {} bytes{}.\n",
                     report.value("format", ""), log::with_commas(report["file_bytes"]),
                     is_fake ? ", since they hold floats" : "");
}

}  // namespace switchyard::quantize
