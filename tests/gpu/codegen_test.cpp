// Generated CUDA, against LibTorch's operators on the same device.
#include <torch/library.h>

#include "base/storage/build_cache.h"
#include "compile/checkpoint.h"
#include "kernels/gpu/nvrtc.h"
#include "models/language_model.h"
#include "tests/compile/compare.h"
#include "tests/gpu/gpu_fixture.h"

namespace switchyard::test {
namespace {

using GpuCodegen = OnGpu;

void expect_compiled(const Region& region) {
  const compile::RegionReport report = region.reports().at(0);
  EXPECT_GT(report.kernels(), 0);
  EXPECT_EQ(report.traces, 1);
  EXPECT_THAT(report.fallback_reasons, ElementsAre());
}

// Several passes, values per row, a broadcast row and a broadcast column.
Tensors by_rows(const Tensors& in) {
  const Tensor x = in[0].to(at::kFloat);
  const Tensor unit = x * at::rsqrt(x.square().mean(-1, true) + 1e-6);
  const Tensor shifted = unit - unit.amax(-1, true);
  return {(shifted.exp() / shifted.exp().sum(-1, true)).to(in[0].dtype()) * in[1] + in[2],
          x.amin(-1, true)};
}

// Work per row without a reduction, and operands that walk backwards or across.
Tensors by_elements(const Tensors& in) {
  const Tensor gate = in[2].sigmoid();
  return {at::silu(in[0]) * gate + in[0].flip(1) * in[1], gate, in[0] > in[1],
          in[0].t().contiguous()};
}

TEST_P(GpuCodegen, RowsOfAnyLengthAndType) {
  const std::pair<at::ScalarType, int64_t> cases[] = {
      {at::kFloat, 3},     {at::kFloat, 12},      {at::kFloat, 520},     {at::kFloat, 4100},
      {at::kBFloat16, 64}, {at::kBFloat16, 1030}, {at::kBFloat16, 2048}, {at::kHalf, 128}};
  for (const auto& [type, columns] : cases) {
    for (const Function& function : {Function(by_rows), Function(by_elements)}) {
      Region region("r", function);
      for (const int64_t rows : {5, 0, 1, columns > 200 ? 9 : 150}) {
        const auto random = [&](at::IntArrayRef sizes) {
          return up(at::randn(sizes).to(type).requires_grad_());
        };
        const Tensors inputs{random({rows, columns}), random({columns}), random({rows, 1})};
        compile::mark_dynamic(inputs[0], 0);
        compile::mark_dynamic(inputs[2], 0);
        EXPECT_TRUE(agree(std::ref(region), function, inputs, type == at::kFloat ? 1e-5 : 0x1p-7))
            << type << " " << rows << " x " << columns;
      }
      expect_compiled(region);
    }
  }
}

TEST_P(GpuCodegen, OneKernelServesPackedAndMisalignedRows) {
  for (const Function& function : {Function(by_rows), Function(by_elements)}) {
    Region region("r", function, {.shapes = compile::ShapePolicy::kDynamic});
    for (const auto& [columns, skipped] :
         {std::pair(16, 0), {16, 1}, {15, 0}, {2052, 0}, {777, 2}}) {
      const Tensor x = up(at::randn({skipped + 7 * columns})).slice(0, skipped).view({7, columns});
      const Tensors inputs{x.detach().requires_grad_(), up(leaf({columns})), up(leaf({7, 1}))};
      EXPECT_TRUE(agree(std::ref(region), function, inputs, 1e-5)) << columns << " " << skipped;
    }
    expect_compiled(region);
  }
}

TEST_P(GpuCodegen, WorkPerRowIsDoneWhenRowsAreEmpty) {
  const Function function = [](const Tensors& in) {
    const Tensor gate = in[1].exp();
    return Tensors{in[0] * gate, gate};
  };
  Region region("r", function);
  for (const int64_t columns : {8, 0}) {
    const Tensors inputs{up(leaf({3, columns})), up(leaf({3, 1}))};
    compile::mark_dynamic(inputs[0], 1);
    EXPECT_TRUE(agree(std::ref(region), function, inputs, 1e-6));
  }
  expect_compiled(region);
}

TEST_P(GpuCodegen, ARegionMayComputeOnTheHostToo) {
  const Function function = [](const Tensors& in) {
    const Tensor factor = in[1].exp();
    return Tensors{(in[0].sum(-1) * factor).tanh(), factor + 1};
  };
  Region region("r", function);
  EXPECT_TRUE(agree(std::ref(region), function, {up(leaf({5})), at::randn({})}, 1e-5));
  expect_compiled(region);
}

TEST_P(GpuCodegen, BackwardsRunBeforeAndAfterTheFirstCheckpoint) {
  const Function plain = [](const Tensors& in) { return Tensors{in[0].sin().exp()}; };
  const Function recomputed = [&](const Tensors& in) { return compile::checkpoint(plain, in); };
  EXPECT_TRUE(agree(plain, recomputed, {up(leaf({5}))}, 0));
}

RUN_ON_GPUS(GpuCodegen);

class Nvrtc : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!kernels::why_no_nvrtc().empty()) GTEST_SKIP() << kernels::why_no_nvrtc();
  }
};

TEST_F(Nvrtc, TheCacheKeepsOneEntryPerArchitectureAndAnErrorNamesItsLine) {
  const Scratch scratch;
  const ScopedVariable cache("SWITCHYARD_CACHE", scratch / "cache");
  const std::string source = "extern \"C\" __global__ void set(int* x) { *x = 1; }";
  const std::string cubin = kernels::compile_cubin(source, 90);
  EXPECT_TRUE(cubin.starts_with("\177ELF"));
  const fs::path entry = expand_glob(scratch / "cache/kernels/*").at(0);
  const auto built = fs::last_write_time(entry);
  EXPECT_EQ(kernels::compile_cubin(source, 90), cubin);
  EXPECT_EQ(fs::last_write_time(entry), built);
  EXPECT_NE(kernels::compile_cubin(source, 80), cubin);
  EXPECT_THAT([] { kernels::compile_cubin("\nint x = y;", 90); },
              ::testing::ThrowsMessage<BuildError>(HasSubstr("kernels.cu(2): error")));
}

// Makes the Meta device a GPU whose kernels are compiled and never run.
class CompileOnly final : public kernels::Gpu {
 public:
  CompileOnly() : Gpu({"none", "0", 90, 0}) {
    kernels::set_gpu(at::kMeta, this);
    missing_.impl("flip", [](const Tensor& x, at::IntArrayRef) { return at::empty_like(x); });
    missing_.impl("addmm.dtype_out",
                  [](const Tensor&, const Tensor&, const Tensor&, at::ScalarType, const at::Scalar&,
                     const at::Scalar&, Tensor& out) -> Tensor& { return out; });
  }
  ~CompileOnly() override { kernels::set_gpu(at::kMeta, nullptr); }

  kernels::GpuModule load(const std::string& source) override {
    return [cubin = kernels::compile_cubin(std::string(kernels::gpu_prelude()) + source,
                                           info.capability)](const std::string& name) {
      EXPECT_THAT(cubin, HasSubstr(".text." + name));
      return [](int64_t, void**) {};
    };
  }
  int64_t peak_bytes() const override { return 0; }

 private:
  torch::Library missing_{torch::Library::IMPL, "aten", c10::DispatchKey::Meta, __FILE__, __LINE__};
};

// The first and the last layer at their full width, with no memory behind it. The quantiser's
// kernels do not depend on the model, and the simulated GPU compiles them.
std::vector<compile::RegionReport> trace_on_meta(const trainer::Job& job, at::ScalarType dtype) {
  nlohmann::json json = job.model.config;
  json.emplace("vocab_size", 257);
  const models::ModelConfig config = models::parse_model_config(json);
  const auto model = models::build_model(config);
  const at::TensorOptions on_meta = at::TensorOptions(dtype).device(at::kMeta);
  nn::allocate_parameters(*model, on_meta);
  for (const auto& [name, slot] : model->named_parameters())
    (*slot)->set_requires_grad(!slot->is_state());

  compile::RegionOptions options = job.compile.region_options("model");
  options.recompute = job.activation_checkpoint.within_regions();
  models::BlockRegions regions(options);
  compile::TypedRegion loss("loss", &models::LanguageModel::loss,
                            job.compile.region_options("loss"));
  const Tensor ids_BS = at::empty({job.training.local_batch_size.value_or(8), job.training.seq_len},
                                  on_meta.dtype(at::kLong));
  const models::Rope rope(config, ids_BS[0]);
  const auto run = [&](models::Block& block, const Tensor& x_BSD) {
    if (!block.router()) return regions.dense(block)(block, {x_BSD, rope.cos, rope.sin});
    const auto routed = regions.before(block)(block, {x_BSD, rope.cos, rope.sin});
    const parallel::Dispatched rows{routed.normed_BSD.flatten(0, 1), routed.choice_TK.flatten(),
                                    routed.gate_TK.flatten(),
                                    at::empty({config.num_experts}, on_meta.dtype(at::kInt))};
    for (const Tensor& x : {rows.x_UD, rows.rows_R, rows.gate_R}) compile::mark_dynamic(x, 0);
    return regions.after(block)(
        block, {routed.residual_BSD, regions.experts(*block.experts(), rows), routed.normed_BSD});
  };
  for (const bool training : {true, false}) {
    const at::AutoGradMode gradients(training);
    const Tensor x_BSD = run(*model->blocks().front(), model->embed(ids_BS));
    loss(*model, {run(*model->blocks().back(), x_BSD), ids_BS});
  }

  std::vector<compile::RegionReport> reports = regions.reports();
  std::ranges::copy(loss.reports(), std::back_inserter(reports));
  return reports;
}

void expect_all_to_compile(const fs::path& job, at::ScalarType dtype) {
  const auto reports = trace_on_meta(trainer::read_job(job, {}), dtype);
  EXPECT_GE(reports.size(), 4) << job;
  for (const compile::RegionReport& report : reports) {
    EXPECT_GT(report.kernels(), 0) << job << " " << report.name;
    EXPECT_THAT(report.fallback_reasons, ElementsAre()) << job << " " << report.name;
  }
}

TEST_F(Nvrtc, EveryKernelOfTheQuickStartCompilesForSm90) {
  const CompileOnly gpu;
  expect_all_to_compile("configs/quickstart.yaml", at::kBFloat16);
}

TEST_F(Nvrtc, EveryKernelOfThePublishedShapesCompilesForSm90) {
  const CompileOnly gpu;
  for (const fs::path& job : expand_glob("configs/*.yaml")) {
    for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat})
      expect_all_to_compile(job, dtype);
  }
}

}  // namespace
}  // namespace switchyard::test
