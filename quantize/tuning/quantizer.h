// AutoRound's quantiser (Cheng et al., arXiv:2309.05516). Each weight has a learned offset to its
// rounding, and each group two learned factors on the ends of its range.
#pragma once

#include "compile/region.h"
#include "quantize/tuning/grids.h"

namespace switchyard::quantize {

using compile::Tensors;

// A stack of E matrices of N outputs and K inputs, cut into groups, and what is learned for it.
class Rounding {
 public:
  // Starts at round-to-nearest. Short groups are padded with zeros. For NVFP4, `largest_E` may
  // replace each matrix's own largest magnitude.
  Rounding(const Tensor& weight_ENK, const formats::Encoding& encoding, Tensor largest_E = {});

  const formats::Encoding& encoding() const { return encoding_; }
  Tensors learned() const { return {offset_CJG_, alpha_CJ1_, beta_CJ1_}; }
  void keep_in_bounds() const;  // After a change to those.
  // All that tuning and searching change. The first dimension of each runs through the matrices.
  Tensors state() const { return {offset_CJG_, alpha_CJ1_, beta_CJ1_, low_CJ1_, high_CJ1_}; }
  // What decides the result while nothing has been learned, laid out as state() is.
  std::map<std::string, Tensor> ranges() const {
    return {{"low", low_CJ1_}, {"high", high_CJ1_}, {"largest", largest_C11_}};
  }
  void set_ranges(Tensor low_CJ1, Tensor high_CJ1) {
    low_CJ1_ = std::move(low_CJ1);
    high_CJ1_ = std::move(high_CJ1);
  }
  void let_ranges_grow() { largest_factor_ = 2; }

 private:
  friend class Quantizer;

  Tensors inputs() const {
    return {weight_CJG_, offset_CJG_, alpha_CJ1_, beta_CJ1_, low_CJ1_, high_CJ1_, largest_C11_};
  }
  Tensor group(const Tensor& x_ENK) const;
  Tensor ungroup(const Tensor& x_CJG) const;

  formats::Encoding encoding_;
  int64_t matrices_;
  int64_t rows_;
  int64_t inputs_;
  int64_t height_;  // Of a group,
  int64_t width_;
  int64_t down_;  // and how many there are in a matrix.
  int64_t across_;
  double largest_factor_ = 1;
  Tensor weight_CJG_;
  Tensor low_CJ1_;
  Tensor high_CJ1_;
  Tensor largest_C11_;
  Tensor offset_CJG_;
  Tensor alpha_CJ1_;
  Tensor beta_CJ1_;
};

// For one grid and one number of bits. Every weight is a list of groups to it, so one graph serves
// all shapes, stacked experts included.
class Quantizer final : public nn::Module, public nn::BuiltIn {
 public:
  struct Options {
    std::string name = "quantizer";
    bool groups_vary = false;  // Not all weights will have groups of the same size.
    bool ends_learn = false;   // See find_levels().
    bool uses_kernels = true;  // Those of kernels/rounding.h, where they apply.
    compile::RegionOptions region;
  };

  Quantizer(const formats::Encoding& encoding, Options options);

  // The rounded weights, as floats, differentiable in what `rounding` learns.
  Tensor fake_quantize(const Rounding& rounding);
  // Gives each group the range, among some hundred, with the least error. `importance_EK` weighs
  // the inputs (SignRoundV2, arXiv:2512.04746). `rounding` must not have learned anything yet.
  void search(Rounding& rounding, const Tensor& importance_EK);
  formats::QuantizedWeight quantize(const Rounding& rounding) const;
  // One matrix, as a stack of one, with nothing learned. A search weighs each error by its weight's
  // size.
  formats::QuantizedWeight round(const Tensor& weight_NK, const formats::Encoding& encoding,
                                 bool searches, const Tensor& largest_1 = {});
  std::vector<compile::RegionReport> reports() const;

 private:
  Scales scales_of(const Tensors& inputs) const;
  Tensor codes_of(const Rounding& rounding, const Scales& scales) const;
  void search_by_weight(Rounding& rounding, const Tensor& importance_CJG);
  void search_in_region(Rounding& rounding, const Tensor& importance_CJG);
  Tensors forward(const Tensors& inputs) const;
  Tensors error(const Tensors& inputs_and_importance) const;
  Tensor run(compile::Region& region, const Tensors& inputs);

  formats::Encoding encoding_;  // These never change, and each quantiser has its own regions.
  Options options_;
  compile::Region forward_;
  compile::Region error_;
};

}  // namespace switchyard::quantize
