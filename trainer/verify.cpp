#include "trainer/verify.h"

#include "base/error.h"
#include "trainer/run.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;

// Of the first step, which both runs start from the same weights. Later ones may drift.
struct Bounds {
  double loss;
  double norm;
  double gradient;
};
constexpr Bounds kFloat32Bounds{1e-5, 1e-4, 1e-3};
constexpr Bounds kBFloat16Bounds{5e-3, 2e-2, 0.25};

Job on_one_eager_process(Job job) {
  job.parallelism = {};
  job.activation_checkpoint = {};
  job.compile = {};
  job.compile.enable = false;
  job.moe.max_rows_per_round.reset();
  return job;
}

struct Gap {
  std::string parameter;
  double largest = 0;  // Of the differences,
  double scale = 0;    // and of the reference's elements.

  double relative() const { return largest == 0 ? 0 : largest / scale; }
};

// One entry per parameter, on the first rank, which has the reference.
std::vector<Gap> compare(Trainer& layout, Trainer* reference, Tensor nn::Piece::* field) {
  std::map<std::string, Tensor> wanted;
  if (reference != nullptr) {
    reference->gather(field, [&](const models::FileTensor& tensor, const Tensor& value) {
      wanted[tensor.name] = value;
    });
  }
  std::vector<Gap> gaps;
  layout.gather(field, [&](const models::FileTensor& tensor, const Tensor& value) {
    if (gaps.empty() || gaps.back().parameter != tensor.parameter)
      gaps.push_back({tensor.parameter});
    const Tensor& want = wanted.at(tensor.name);
    Gap& gap = gaps.back();
    gap.largest = std::max(gap.largest, (value - want).abs().max().item<double>());
    gap.scale = std::max(gap.scale, want.abs().max().item<double>());
  });
  return gaps;
}

void print_table(const std::vector<Gap>& gradients, const std::vector<Gap>& weights,
                 int64_t steps) {
  size_t width = 0;
  for (const Gap& gap : gradients) width = std::max(width, gap.parameter.size());
  fmt::print("\nThe largest difference in each tensor, over its largest element:\n");
  fmt::print("{:{}}  first gradient  after step {}\n", "tensor", width, steps);
  for (size_t i = 0; i < gradients.size(); ++i) {
    fmt::print("{:{}}  {:14.1e}  {:12.1e}\n", gradients[i].parameter, width,
               gradients[i].relative(), weights[i].relative());
  }
}

// Returns whether the two agree.
bool print_verdict(const StepStats& got, const StepStats& want, const std::vector<Gap>& gradients,
                   const Bounds& bounds) {
  const double loss = std::abs(got.loss / want.loss - 1);
  const Gap worst = std::ranges::max(gradients, {}, &Gap::relative);
  const double norm = std::abs(got.grad_norm / want.grad_norm - 1);
  const bool agree =
      loss <= bounds.loss && norm <= bounds.norm && worst.relative() <= bounds.gradient;
  fmt::print("\nThey {} at step 1:\n", agree ? "agree" : "DIFFER");
  fmt::print("  loss           {:.1e} (bound {:.1e})\n", loss, bounds.loss);
  fmt::print("  gradient norm  {:.1e} (bound {:.1e})\n", norm, bounds.norm);
  fmt::print("  gradients      {:.1e} (bound {:.1e}) in {}\n", worst.relative(), bounds.gradient,
             worst.parameter);
  if (const auto moved = (got.load_LE - want.load_LE).abs().sum().item<int64_t>() / 2; moved > 0) {
    fmt::print(
        "At least {} of {} choices went to another expert. Rounding can flip a near-tie, which "
        "widens the difference; another debug.seed tells that from a fault.\n",
        moved, want.load_LE.sum().item<int64_t>());
  }
  return agree;
}

}  // namespace

void verify_job(Job job, parallel::World& world) {
  job.quantize_enable = false;
  job.data.validation.clear();
  const int64_t steps = std::min(job.debug.verify_steps, job.training.steps);
  const std::unique_ptr<Inputs> inputs = open_inputs(job, world);
  std::unique_ptr<Inputs> reference_inputs;
  std::unique_ptr<Trainer> reference;
  world.together([&] {
    if (world.rank() != 0) return;
    job.training.global_batch_size = inputs->job.training.global_batch_size;
    job.training.local_batch_size = inputs->microbatch_size;
    job.training.mixed_precision_param = inputs->compute_dtype;
    reference_inputs = std::make_unique<Inputs>(on_one_eager_process(job), 1, 1, inputs->device);
    reference = std::make_unique<Trainer>(*reference_inputs, parallel::Mesh());
  });
  const std::unique_ptr<Trainer> layout = start_trainer(*inputs, world);

  if (reference)
    fmt::print("step  loss on the layout  on one eager process  relative difference\n");
  std::vector<std::pair<StepStats, StepStats>> stats(steps);
  std::vector<Gap> gradients;
  for (auto& [got, want] : stats) {
    got = layout->step();
    world.together([&] {
      if (!reference) return;
      want = reference->step();
      fmt::print("{:4}  {:18.7f}  {:20.7f}  {:19.1e}\n", got.step, got.loss, want.loss,
                 std::abs(got.loss / want.loss - 1));
    });
    if (got.step == 1) gradients = compare(*layout, reference.get(), &nn::Piece::gradients);
  }
  const std::vector<Gap> weights = compare(*layout, reference.get(), &nn::Piece::values);

  bool differ = false;
  if (reference) {
    print_table(gradients, weights, steps);
    differ = !print_verdict(stats[0].first, stats[0].second, gradients,
                            inputs->compute_dtype == at::kFloat ? kFloat32Bounds : kBFloat16Bounds);
    std::fflush(stdout);
  }
  if (world.all().all_sum(at::scalar_tensor(differ, at::kLong)).item<bool>())
    throw JobError("the layout differs from one eager process by more than the bounds");
}

}  // namespace switchyard::trainer
