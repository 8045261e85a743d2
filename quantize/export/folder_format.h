// Hugging Face folders, whose forms docs/formats.md describes.
#pragma once

#include "formats/packed_layer.h"
#include "quantize/export/format.h"

namespace switchyard::quantize {

class FolderFormat : public Format {
 public:
  WeightReader read_back(const Layout& layout, const fs::path& folder) const final;
  at::ScalarType stored_type(const Rounded& model, const FileTensor& tensor) const override;

 protected:
  // Adds the files that go with the weights, and returns the last.
  static fs::path finish(const Rounded& model, const fs::path& folder,
                         const nlohmann::json& quantization = {});
};

// A linear layer or a router, as a quantization_config must describe it.
struct FolderLayer {
  bool is_expert() const;
  std::vector<std::string> all_names() const;  // `names`, and then `fused_names`.

  std::vector<std::string> names;  // See models::known_names().
  std::optional<Scheme> scheme;    // As it is stored.
  bool is_uniform = true;          // All that vLLM fuses with it have the same scheme.
  // Those of the module that vLLM fuses it into, where it looks exceptions up. None for a mix.
  std::vector<std::string> fused_names;
  bool is_tower = false;  // It stands for all layers under its names.
};

// The outermost modules of a wrapper's towers, in the file and once loaded. Loaders rename the
// layers within them, so a config must leave them float as a whole.
std::vector<std::string> tower_names(const models::ModelConfig& config,
                                     const models::Carried& carried);

// Regular expressions, in which one expert stands for all of its layer's. The first matches what
// starts with the name.
std::string name_pattern(const std::string& name);
std::string whole_names_pattern(const std::vector<std::string>& names);

struct FolderPlan {
  Scheme usual;      // That of some layer.
  std::string body;  // See models::FileLayout.
  std::vector<FolderLayer> layers;
};

// A folder in which the tensors of a formats::PackedLayer replace each rounded weight.
class PackedFormat : public FolderFormat {
 public:
  PackedFormat(std::string name, std::string prefix)
      : name_(std::move(name)), prefix_(std::move(prefix)) {}

  bool mixes_experts() const override { return false; }
  void adapt(Layout& layout) const final;
  void check(const Layout& layout, const models::TokenizerFiles& tokenizer_files) const final;
  std::vector<std::string> drawbacks(const Layout& layout) const final;
  fs::path write(const Rounded& model, const fs::path& folder) const final;

 protected:
  // Why a weight cannot be held, and the format to use instead.
  struct Obstacle {
    std::string reason;
    std::string other_format;
  };

  // Why one loader will not take a layer that the format can hold.
  struct Unloadable {
    const char* loader;
    const char* reason;
  };
  static constexpr const char* kTransformers = "transformers";
  static constexpr const char* kVllm = "vLLM";
  static constexpr const char* kServedGroups =
      "its kernels take groups of 32, 64 or 128, and for most shapes whole rows";

  // Whether vLLM has a kernel for the groups of a layer of integers.
  static bool has_served_groups(const models::ModelConfig& config, const FolderLayer& layer);
  // If not, vLLM runs the experts with kernels that take fewer schemes.
  static bool suits_marlin_experts(const models::ModelConfig& config);

  // The names under which readers look for packed experts, one by one.
  virtual models::FileLayout expert_layout(const models::FileLayout& published) const = 0;
  // If not, a family's experts stay float and as they are published, unless an exception names
  // them.
  virtual bool packs_experts_unasked(const models::FileLayout& published) const = 0;
  virtual std::optional<Obstacle> find_experts_obstacle(
      const models::FileLayout& published, const std::optional<Scheme>& scheme) const = 0;
  // The rules are those of transformers 5.27.1 and vLLM 0.36, which tests/compare checks.
  virtual std::vector<Unloadable> find_unloadable(const models::ModelConfig& config,
                                                  const FolderPlan& plan,
                                                  const FolderLayer& layer) const = 0;
  // The same rounding, in terms that readers accept for a weight with so many inputs.
  virtual Scheme as_stored(Scheme scheme, int64_t inputs) const = 0;
  // This and the next get schemes as they are stored.
  virtual std::optional<Obstacle> find_obstacle(const FileTensor& tensor, const Scheme& scheme,
                                                const Scheme& usual) const = 0;
  virtual formats::Packing packing(const Scheme& scheme, const nlohmann::json& config) const = 0;
  virtual nlohmann::json quantization_config(const FolderPlan& plan) const = 0;

 private:
  models::FileLayout file_layout(const Layout& layout) const;
  std::optional<Scheme> stored_scheme(const Layout& layout, const FileTensor& tensor) const;
  FolderPlan plan(const Layout& layout, const models::Carried& carried = {}) const;

  std::string name_;
  std::string prefix_;
};

inline constexpr std::string_view kHeadLayer = "lm_head";

std::unique_ptr<Format> make_auto_round_format(const std::string& name, const std::string& prefix);
std::unique_ptr<Format> make_gptq_format(const std::string& name, const std::string& prefix);
std::unique_ptr<Format> make_awq_format(const std::string& name, const std::string& prefix);
std::unique_ptr<Format> make_compressed_format(const std::string& name, const std::string& prefix);
std::unique_ptr<Format> make_fp8_format(const std::string& prefix);
std::unique_ptr<Format> make_mxfp4_format(const std::string& prefix);
std::unique_ptr<Format> make_fake_format(const std::string& prefix);

}  // namespace switchyard::quantize
