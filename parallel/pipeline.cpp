#include "parallel/pipeline.h"

#include <deque>
#include <map>

namespace switchyard::parallel {
namespace {

// The messages between a rank and its two neighbours: activations one way, gradients the other.
class Links {
 public:
  Links(const PipelineSchedule& schedule, const Group& group)
      : group_(group), num_stages_(schedule.num_stages()), window_(schedule.send_window()) {}

  // The function returns the pass's input, which is undefined at the end that it starts from.
  std::function<Tensor()> start_receive(const Pass& pass, const StageWork& work) const {
    const int64_t from = pass.stage - step(pass);
    if (from < 0 || from == num_stages_) return [] { return Tensor(); };
    const Tensor x = work.make_buffer();
    return [buffer = x, wait = group_.start_receive(x, from % group_.size(), pass.is_backward)] {
      wait();
      return buffer;
    };
  }

  // It does not wait, or two neighbours could wait for each other. Old sends are waited for, to
  // free their tensors.
  void send(const Pass& pass, const Tensor& x) {
    const int64_t to = pass.stage + step(pass);
    if (to < 0 || to == num_stages_) return;
    std::deque<Pending>& sends = sends_[pass.is_backward];
    sends.push_back(
        group_.start_send(x.detach().contiguous(), to % group_.size(), pass.is_backward));
    for (; std::ssize(sends) > window_; sends.pop_front()) sends.front()();
  }

  void finish() {
    for (std::deque<Pending>& sends : sends_) {
      for (; !sends.empty(); sends.pop_front()) sends.front()();
    }
  }

 private:
  static int64_t step(const Pass& pass) { return pass.is_backward ? -1 : 1; }

  const Group& group_;
  int64_t num_stages_;
  int64_t window_;
  std::array<std::deque<Pending>, 2> sends_;
};

}  // namespace

PipelineSchedule::PipelineSchedule(const Degrees& degrees, int64_t flush)
    : ranks_(degrees.pipeline),
      stages_per_rank_(degrees.stages_per_rank()),
      flush_(ranks_ > 1 && degrees.pipeline_schedule == "GPipe" ? flush : 0) {}

int64_t PipelineSchedule::depth(int64_t rank) const {
  if (flush_ > 0) return flush_;
  const int64_t later = ranks_ - 1 - rank;
  return 1 + (stages_per_rank_ == 1 ? later : 2 * later + (stages_per_rank_ - 1) * ranks_);
}

std::vector<Pass> PipelineSchedule::passes(int64_t rank, int64_t microbatches) const {
  // Microbatches go through a rank's stages in groups of one per rank. A short last group is
  // scheduled as a full one, whose missing passes are left out.
  const int64_t total = (microbatches + ranks_ - 1) / ranks_ * num_stages();
  std::vector<Pass> all;
  const auto add = [&](bool is_backward, int64_t index) {
    const int64_t turn = index / ranks_ % stages_per_rank_;
    const int64_t stage = (is_backward ? stages_per_rank_ - 1 - turn : turn) * ranks_ + rank;
    const int64_t microbatch = index / num_stages() * ranks_ + index % ranks_;
    if (microbatch < microbatches) all.push_back({is_backward, stage, microbatch});
  };
  for (int64_t forwards = 0, backwards = 0; backwards < total; ++backwards) {
    const int64_t oldest = flush_ > 0 ? backwards / flush_ * flush_ : backwards;
    for (; forwards < std::min(oldest + depth(rank), total); ++forwards) add(false, forwards);
    add(true, backwards);
  }
  return all;
}

void run_pipeline(const PipelineSchedule& schedule, const Group& group, int64_t microbatches,
                  const StageWork& work) {
  std::vector<Pass> passes = schedule.passes(group.rank(), microbatches);
  if (!work.backward) std::erase_if(passes, [](const Pass& pass) { return pass.is_backward; });
  Links links(schedule, group);
  std::map<std::pair<int64_t, int64_t>, std::pair<Tensor, StageWork::Result>> unfinished;

  std::function<Tensor()> receive = links.start_receive(passes.at(0), work);
  for (size_t i = 0; i < passes.size(); ++i) {
    const Pass& pass = passes[i];
    const Tensor received = receive();
    if (i + 1 < passes.size()) receive = links.start_receive(passes[i + 1], work);
    const std::pair key(pass.stage, pass.microbatch);
    if (pass.is_backward) {
      const auto [input, result] = std::move(unfinished.extract(key).mapped());
      std::vector<Tensor> roots{result.loss};
      std::vector<Tensor> gradients{at::ones_like(result.loss)};
      if (received.defined()) {
        roots.push_back(result.x);
        gradients.push_back(received);
      }
      work.backward(roots, gradients, pass.microbatch == microbatches - 1);
      if (input.defined()) links.send(pass, input.grad());
    } else {
      const Tensor input =
          received.defined() ? received.detach().requires_grad_(bool(work.backward)) : received;
      const StageWork::Result result = work.forward(pass, input);
      links.send(pass, result.x);
      if (work.backward) unfinished[key] = {input, result};
    }
  }
  links.finish();
}

}  // namespace switchyard::parallel
