#include "formats/scaled_floats.h"

#include "base/error.h"

namespace switchyard::formats {
namespace {

constexpr int64_t kMxBlock = 32;

int64_t blocks_in(int64_t size, int64_t block) { return size / block + (size % block != 0); }

// The values of the two codes in each possible byte.
Tensor e2m1_pairs() {
  const Tensor sizes = at::tensor({0.F, 0.5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F});
  const Tensor values = at::cat({sizes, -sizes});
  return at::stack({values.repeat(16), values.repeat_interleave(16)}, 1);
}

}  // namespace

std::vector<int64_t> fp8_shape(const Tensor& codes, const Tensor& scales, Fp8Block block,
                               const std::string& name) {
  require(codes.scalar_type() == at::kFloat8_e4m3fn && codes.dim() >= 2,
          "{} has FP8 scales, but is not a matrix of F8_E4M3", name);
  std::vector<int64_t> grid = codes.sizes().vec();
  grid.end()[-2] = blocks_in(codes.size(-2), block.rows);
  grid.end()[-1] = blocks_in(codes.size(-1), block.columns);
  require(scales.is_floating_point() && scales.sizes() == grid,
          "{} has scales of shape {}, but weight_block_size = [{}, {}] needs floats of shape {}",
          name, scales.sizes().vec(), block.rows, block.columns, grid);
  return codes.sizes().vec();
}

Tensor unpack_fp8(const Tensor& codes, const Tensor& scales, Fp8Block block, const Window& window) {
  const Tensor per_weight =
      scales.to(at::kFloat)
          .index_select(1, window.columns.indices().floor_divide(block.columns))
          .index_select(0, window.rows.indices().floor_divide(block.rows));
  return window.of(codes).to(at::kFloat).mul_(per_weight);
}

std::vector<int64_t> mxfp4_shape(const Tensor& blocks, const Tensor& scales,
                                 const std::string& name) {
  std::vector<int64_t> shape = scales.sizes().vec();
  shape.push_back(kMxBlock / 2);
  require(blocks.scalar_type() == at::kByte && scales.scalar_type() == at::kByte &&
              scales.dim() >= 2 && blocks.sizes() == shape,
          "{} has blocks of shape {} and scales of shape {}, but MXFP4 has 16 bytes of codes for "
          "each byte of scale",
          name, blocks.sizes().vec(), scales.sizes().vec());
  shape.pop_back();
  shape.back() *= kMxBlock;
  return shape;
}

Tensor unpack_mxfp4(const Tensor& blocks, const Tensor& scales, const Window& window) {
  const Tensor values = at::embedding(e2m1_pairs(), window.rows.of(blocks, 0).to(at::kInt));
  const Tensor powers = window.rows.of(scales, 0).view(at::kFloat8_e8m0fnu).to(at::kFloat);
  return window.columns.of(values.flatten(2).mul_(powers.unsqueeze(2)).flatten(1), 1);
}

}  // namespace switchyard::formats
