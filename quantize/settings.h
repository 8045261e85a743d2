#pragma once

#include "base/options.h"

namespace switchyard::quantize {

// What the user asked for, under auto-round's names. What is unset comes from the scheme or the
// recipe.
struct Settings {
  std::vector<std::string> dataset;
  std::string scheme = "W4A16";
  std::optional<int64_t> bits;
  std::optional<int64_t> group_size;
  bool asym = false;
  std::string recipe = "default";
  std::optional<int64_t> iters;
  std::optional<double> lr;
  int64_t nsamples = 128;
  std::optional<int64_t> seqlen;
  int64_t batch_size = 8;
  int64_t eval_nsamples = 64;
  std::vector<std::string> ignore_layers;
  bool enable_alg_ext = false;
  bool disable_opt_rtn = true;
  bool disable_torch_compile = false;
  bool disable_amp = false;
  std::string format = "auto_round";
  int64_t seed = 42;
  bool overwrite = false;

  void declare(Options& options);
};

// The same with every value decided.
struct Plan {
  // `prefix` is "--" or "quantize.", for messages. Rejects schemes that are not built.
  Plan(const Settings& settings, int64_t default_seqlen, std::string prefix,
       bool has_fast_bfloat16 = false);

  std::string prefix;
  int64_t bits;
  int64_t group_size;
  int64_t iters;
  double lr;
  int64_t nsamples;
  int64_t seqlen;
  int64_t batch_size;
  int64_t eval_nsamples;
  std::vector<std::string> ignore_layers;
  std::string format;
  int64_t seed;
  bool compile;
  bool amp;  // Blocks run in bfloat16 while they are tuned.
};

}  // namespace switchyard::quantize
