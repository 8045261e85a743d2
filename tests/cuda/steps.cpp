#include "tests/cuda/steps.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include "kernels/gpu/gpu.h"
#include "trainer/plan/estimate.h"

namespace switchyard::test {

Journal journal_of(const std::function<void()>& action) {
  EXPECT_THAT(stand_in::take_journal().refusals, IsEmpty()) << "before the action";
  action();
  Journal journal = stand_in::take_journal();
  EXPECT_THAT(journal.refusals, IsEmpty());
  return journal;
}

std::vector<Launch> launches_of(const Journal& journal, std::string_view part) {
  std::vector<Launch> found;
  std::ranges::copy_if(journal.launches, std::back_inserter(found), [&](const Launch& launch) {
    return launch.kernel.find(part) != std::string::npos;
  });
  return found;
}

std::vector<stand_in::Place> computation_of(const Journal& journal) {
  std::vector<stand_in::Place> places;
  const auto add = [&](const auto& entries) {
    for (const auto& entry : entries) places.push_back(entry.place);
  };
  add(journal.launches);
  add(journal.matmuls);
  add(journal.cudnn_graphs);
  add(journal.copies);
  return places;
}

WarmJob::WarmJob(const std::string& file, const Words& flags)
    : job(trainer::read_job(fs::path("configs") / file, flags + Words{"--job.device=cuda"})),
      inputs(trainer::open_inputs(job, world())) {
  c10::cuda::CUDACachingAllocator::emptyCache();
  c10::cuda::CUDACachingAllocator::resetPeakStats(inputs->device.index());
  trainer = trainer::start_trainer(*inputs, world(), nullptr, /*fills_weights=*/false);
  step();
}

Journal WarmJob::step() const {
  return journal_of([&] { trainer->start_step(); });
}

int64_t WarmJob::microbatches() const {
  return job.training.global_batch_size / world().size() / inputs->microbatch_size;
}

double WarmJob::share_of_planned_memory() const {
  const trainer::Footprint plan =
      trainer::Estimator(job, inputs->config, world().size(), /*on_gpus=*/true,
                         inputs->compute_dtype, world().local_size())
          .memory({job.parallelism, job.activation_checkpoint, inputs->local_batch_size});
  return static_cast<double>(kernels::find_gpu(inputs->device)->peak_bytes()) /
         (plan.total() - plan.nccl - plan.program);
}

}  // namespace switchyard::test
