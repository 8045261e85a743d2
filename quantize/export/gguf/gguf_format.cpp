// One file for llama.cpp, with the model's description and its tokeniser in the header.
#include "base/error.h"
#include "base/log.h"
#include "formats/gguf_blocks.h"
#include "formats/mapped_tensor.h"
#include "quantize/export/gguf/gguf_architecture.h"
#include "quantize/export/gguf/gguf_mix.h"
#include "quantize/export/gguf/gguf_tensors.h"
#include "quantize/export/gguf/gguf_tokenizer.h"
#include "quantize/scheme_assignment.h"

namespace switchyard::quantize {
namespace {

using formats::GgufEntry;
using formats::GgufType;
using gguf::Place;

constexpr const char* kFile = "model.gguf";
constexpr uint32_t kQuantizationVersion = 2;

GgufType type_for(const Layout& layout, const Place& place) {
  if (const auto scheme = scheme_of(layout, place.sources[0]))
    return *formats::gguf_type_of(*scheme);
  return place.storage == gguf::Storage::kFloat32 ? formats::kGgufF32 : formats::kGgufF16;
}

// ATen converts bfloat16 to float16 one element at a time, but has SIMD loops through float32.
Tensor as_halves(const Tensor& floats, const std::string& name) {
  constexpr int64_t kChunk = 1 << 18;
  constexpr float kOverflow = 65520;  // The least that rounds to infinity.
  const Tensor all = floats.flatten();
  const Tensor halves = at::empty(all.sizes(), at::kHalf);
  for (int64_t first = 0; first < all.numel(); first += kChunk) {
    const Tensor chunk = all.slice(0, first, first + kChunk).to(at::kFloat);
    const auto [lowest, highest] = chunk.aminmax();
    require(std::max(-lowest.item<float>(), highest.item<float>()) < kOverflow,
            "{} has values that are too large for GGUF's F16", name);
    halves.slice(0, first, first + kChunk).copy_(chunk);
  }
  return halves.view(floats.sizes());
}

// On the CPU, as the file has it but for what Place::arrange() does.
Tensor encode(const Rounded& model, const FileTensor& tensor, const GgufType& type) {
  if (type == formats::kGgufF32) return model.floats(tensor).to(at::kCPU, at::kFloat);
  if (type != formats::kGgufF16) return formats::pack_gguf(model.quantized(tensor));
  return as_halves(model.floats(tensor).cpu(), tensor.name);
}

class Reader {
 public:
  Reader(const Layout& layout, const fs::path& path) : file_(std::make_shared<MappedFile>(path)) {
    std::map<std::string, GgufEntry> entries;
    for (const GgufEntry& entry : formats::parse_gguf(file_->bytes(), path))
      entries.emplace(entry.name, entry);
    for (Place& place : gguf::place_tensors(layout)) {
      const auto found = entries.find(place.name);
      require(found != entries.end() && found->second.sizes == place.sizes,
              "{} has no {} of the shape {}", path.string(), place.name, place.sizes);
      const std::string parameter = place.sources[0].parameter;
      stored_[parameter].emplace_back(std::move(place), found->second);
    }
  }

  Tensor operator()(const FileTensor& tensor) const {
    Tensor floats = at::empty(tensor.sizes, at::kFloat);
    for (const auto& [place, entry] : stored_.at(tensor.parameter)) {
      const int64_t bytes = entry.bytes() / std::ssize(place.sources);
      const Tensor rows =
          formats::mapped_tensor(file_, entry.offset + tensor.expert.value_or(0) * bytes,
                                 {bytes / entry.row_bytes(), entry.row_bytes()}, at::kByte);
      place.restore(formats::decode_gguf(rows, entry.type), floats);
    }
    return floats;
  }

 private:
  std::shared_ptr<MappedFile> file_;
  std::map<std::string, std::vector<std::pair<Place, GgufEntry>>> stored_;  // By parameter.
};

class GgufFormat final : public Format {
 public:
  GgufFormat(const FormatId& id, std::string prefix) : id_(id), prefix_(std::move(prefix)) {}

  std::optional<Scheme> own_scheme() const override { return formats::scheme_of(id_.mix->usual); }
  bool mixes_experts() const override { return false; }

  void adapt(Layout& layout) const override {
    require(!own_scheme() || layout.usual == own_scheme(),
            "{} has its own scheme, so it cannot be {}; leave out {}scheme and the like", flag(),
            layout.usual.name(), prefix_);
    naming_the_flag([&] {
      gguf::check_settings(layout);
      gguf::apply_mix(*id_.mix, layout);
    });
  }

  void check(const Layout& layout, const models::TokenizerFiles& tokenizer_files) const override {
    std::vector<std::string> warnings;
    naming_the_flag([&] {
      gguf::check_settings(layout);
      warnings = gguf::describe_tokenizer(tokenizer_files, layout.config).warnings;
    });
    for (const Place& place : gguf::place_tensors(layout)) check_schemes(layout, place);
    if (std::exchange(has_warned_, true)) return;
    gguf::warn_of_settings(layout.config);
    for (const std::string& warning : warnings) log::warn("{}", warning);
  }

  fs::path write(const Rounded& model, const fs::path& folder) const override {
    const std::vector<Place> places = gguf::place_tensors(model.layout);
    const Tensor divisors = gguf::rope_divisors(model.layout.config);
    std::vector<GgufEntry> entries;
    entries.reserve(places.size() + 1);
    for (const Place& place : places)
      entries.push_back({place.name, type_for(model.layout, place), place.sizes});
    if (divisors.defined())
      entries.push_back({"rope_freqs.weight", formats::kGgufF32, {divisors.numel()}});

    OutputFile file(folder / kFile);
    file.write(formats::gguf_header(metadata(model), entries));
    for (size_t i = 0; i < entries.size(); ++i) {
      if (i == places.size()) {
        file.write(formats::bytes_of(divisors));
      } else {
        for (const FileTensor& source : places[i].sources)
          file.write(formats::bytes_of(places[i].arrange(encode(model, source, entries[i].type))));
      }
      file.write(formats::gguf_padding(entries[i].bytes()));
    }
    file.sync();
    return kFile;
  }

  WeightReader read_back(const Layout& layout, const fs::path& folder) const override {
    return Reader(layout, folder / kFile);
  }

  at::ScalarType stored_type(const Rounded& model, const FileTensor& tensor) const override {
    const Place place = gguf::place_of(tensor, model.layout.config);
    return type_for(model.layout, place) == formats::kGgufF16 ? at::kHalf : at::kFloat;
  }

  Tensor as_read_back(const Rounded& model, const FileTensor& tensor,
                      const Tensor& values) const override {
    const Tensor stored = Format::as_read_back(model, tensor, values);
    const models::GgufTensor form = gguf::place_of(tensor, model.layout.config).form;
    return form.to_file ? form.from_file(form.to_file(stored)) : stored;
  }

  models::ModelConfig as_run(models::ModelConfig config) const override {
    config.rope = gguf::rope_as_run(config);
    config.attention.latent_eps = config.norm_eps;
    return config;
  }

 private:
  std::string flag() const { return fmt::format("{}format {}", prefix_, id_.name()); }

  void naming_the_flag(const std::function<void()>& action) const {
    try {
      action();
    } catch (const InputError& error) {
      reject("{}: {}; choose another format", flag(), error.what());
    }
  }

  void check_schemes(const Layout& layout, const Place& place) const {
    const FileTensor& first = place.sources[0];
    const std::optional<Scheme> scheme = scheme_of(layout, first);
    for (const FileTensor& source : place.sources) {
      if (scheme_of(layout, source) == scheme) continue;
      reject("{} keeps a layer's experts in one tensor; give {} and {} the same scheme", flag(),
             first.name, source.name);
    }
    if (!scheme) return;
    require(place.storage == gguf::Storage::kAny,
            "{} holds {} only as floats; name it in {}ignore_layers", flag(), first.name, prefix_);
    const std::optional<GgufType> type = formats::gguf_type_of(*scheme);
    require(type.has_value(),
            "{} cannot hold {} as {}; give it GGUF:Q4_0, GGUF:Q4_1, GGUF:Q8_0, GGUF:Q4_K or "
            "GGUF:Q6_K",
            flag(), first.name, scheme->name());
    require(place.unbroken_inputs() % type->block_weights == 0,
            "{} cannot hold {} as {}, since {} does not divide its {} inputs; give it another "
            "scheme, or name it in {}ignore_layers",
            flag(), first.name, type->name, type->block_weights, place.unbroken_inputs(), prefix_);
  }

  formats::GgufMetadata metadata(const Rounded& model) const {
    formats::GgufMetadata all = gguf::describe_model(model.layout.config);
    all.emplace_back("general.file_type", id_.mix->file_type);
    all.emplace_back("general.quantization_version", kQuantizationVersion);
    std::ranges::move(gguf::describe_tokenizer(model.tokenizer_files, model.layout.config).metadata,
                      std::back_inserter(all));
    return all;
  }

  FormatId id_;
  std::string prefix_;
  mutable bool has_warned_ = false;  // A budget of bits checks one layout for each option.
};

}  // namespace

std::unique_ptr<Format> make_gguf_format(const FormatId& id, const std::string& prefix) {
  return std::make_unique<GgufFormat>(id, prefix);
}

}  // namespace switchyard::quantize
