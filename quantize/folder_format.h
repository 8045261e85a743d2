// Hugging Face folders, whose forms docs/formats.md describes.
#pragma once

#include "formats/packed_layer.h"
#include "quantize/format.h"

namespace switchyard::quantize {

class FolderFormat : public Format {
 public:
  WeightReader read_back(const Layout& layout, const fs::path& folder) const final;

 protected:
  // Adds the files that go with the weights, and returns the last.
  static fs::path finish(const Rounded& model, const fs::path& folder,
                         const nlohmann::json& quantization = {});
};

// A linear layer or a router, as a quantization_config must describe it.
struct FolderLayer {
  // A regular expression that matches its names, and those of its fellow experts, from the start.
  std::string pattern() const;

  std::vector<std::string> names;  // In the file, and in a loaded model if that is another.
  bool is_expert;
  std::optional<Scheme> scheme;  // As it is stored.
};

struct FolderPlan {
  Scheme usual;  // That of some layer.
  std::vector<FolderLayer> layers;
};

// A folder in which the tensors of a formats::PackedLayer replace each rounded weight.
class PackedFormat : public FolderFormat {
 public:
  PackedFormat(std::string name, std::string prefix)
      : name_(std::move(name)), prefix_(std::move(prefix)) {}

  bool mixes_experts() const override { return false; }
  void adapt(Layout& layout) const final;
  void check(const Layout& layout, const models::Companions& companions) const final;
  fs::path write(const Rounded& model, const fs::path& folder) const final;
  at::ScalarType stored_type(const Rounded& model, const FileTensor& tensor) const final;

 protected:
  // Why a weight cannot be held, and the format to use instead.
  struct Obstacle {
    std::string reason;
    std::string other_format;
  };

  // The names under which readers look for packed experts, if they do so at all.
  virtual std::optional<models::FileLayout> expert_layout(
      const models::FileLayout& published) const = 0;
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
  FolderPlan plan(const Layout& layout) const;

  std::string name_;
  std::string prefix_;
};

inline constexpr std::string_view kHeadLayer = "lm_head";

std::unique_ptr<Format> make_auto_round_format(const std::string& name, const std::string& prefix);
std::unique_ptr<Format> make_gptq_format(const std::string& name, const std::string& prefix);
std::unique_ptr<Format> make_awq_format(const std::string& name, const std::string& prefix);
std::unique_ptr<Format> make_compressed_format(const std::string& name, const std::string& prefix);

}  // namespace switchyard::quantize
