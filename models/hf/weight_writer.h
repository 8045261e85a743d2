// Writes a model's weights in the form that its family's published files have.
#pragma once

#include "formats/shards.h"
#include "models/hf/carried.h"
#include "models/hf/file_tensors.h"
#include "models/language_model.h"

namespace switchyard::models {

// State keeps float32, as does a parameter that asks for it, whatever the weights are saved as.
at::ScalarType saved_type(const FileTensor& tensor, at::ScalarType dtype);

// It holds one layer's stack of experts at most, and only for a family that stacks them.
class WeightWriter {
 public:
  WeightWriter(LanguageModel& model, const fs::path& file, at::ScalarType dtype,
               double shard_bytes = formats::kUsualShardBytes, Carried carried = {});

  // Takes each of file_tensors(model), in that order.
  void write(const FileTensor& tensor, const Tensor& value);
  void finish();  // Adds the carried tensors.

 private:
  struct Stack {
    int64_t missing = 0;  // Its parts that are yet to come.
    Tensor values;
  };

  std::vector<formats::TensorEntry> plan(LanguageModel& model);

  FileLayout layout_;
  at::ScalarType dtype_;
  Carried carried_;
  std::map<std::string, Stack> stacks_;
  formats::ShardWriter shards_;
};

// All of `ranks` call it, and the first writes `file`, or shards beside it if the model is large.
void save_weights(LanguageModel& model, Pieces pieces, const fs::path& file, at::ScalarType dtype,
                  const parallel::Group& ranks, const Carried& carried);

}  // namespace switchyard::models
