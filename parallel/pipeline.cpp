#include "parallel/pipeline.h"

#include <deque>
#include <map>

namespace switchyard::parallel {
namespace {

// The messages between a rank and its two neighbours: activations one way, gradients the other.
class Links {
 public:
  Links(const PipelineSchedule& schedule, const Group& group)
      : group_(group), num_stages_(schedule.num_stages()) {}

  bool is_here(int64_t stage) const { return exists(stage) && rank_of(stage) == group_.rank(); }

  // Starts to receive the result of another rank's pass.
  void expect(const Pass& theirs, const Tensor& buffer) {
    receives_[{theirs.is_backward, theirs.target(), theirs.microbatch}] = {
        buffer, group_.start_receive(buffer, rank_of(theirs.stage))};
  }

  // The pass's input, which is undefined at the end that it starts from.
  Tensor receive(const Pass& pass) {
    if (!exists(pass.source())) return {};
    const auto [buffer, wait] = std::move(receives_.extract(pass).mapped());
    wait();
    return buffer;
  }

  // It does not wait, since the receiver may be busy. Old sends are waited for, to free their
  // tensors.
  void send(const Pass& pass, const Tensor& x) {
    constexpr size_t kMostInFlight = 4;
    if (!exists(pass.target())) return;
    sends_.push_back(group_.start_send(x.detach().contiguous(), rank_of(pass.target())));
    for (; sends_.size() > kMostInFlight; sends_.pop_front()) sends_.front()();
  }

  void finish() {
    for (; !sends_.empty(); sends_.pop_front()) sends_.front()();
  }

 private:
  bool exists(int64_t stage) const { return stage >= 0 && stage < num_stages_; }
  int64_t rank_of(int64_t stage) const { return stage % group_.size(); }

  const Group& group_;
  int64_t num_stages_;
  std::map<Pass, std::pair<Tensor, Pending>> receives_;
  std::deque<Pending> sends_;
};

}  // namespace

PipelineSchedule::PipelineSchedule(const Degrees& degrees, int64_t flush)
    : ranks_(degrees.pipeline),
      stages_per_rank_(degrees.stages_per_rank()),
      flush_(ranks_ > 1 && degrees.pipeline_schedule == Degrees::Schedule::kGPipe ? flush : 0) {}

std::vector<int64_t> PipelineSchedule::stages_of(int64_t rank) const {
  std::vector<int64_t> stages;
  for (int64_t stage = rank; stage < num_stages(); stage += ranks_) stages.push_back(stage);
  return stages;
}

LayerRange PipelineSchedule::layers_of(int64_t stage, int64_t num_layers,
                                       const std::vector<int64_t>& dependent_layers) const {
  const auto first = [&](int64_t of) {
    return first_layer_of(of, num_stages(), num_layers, dependent_layers);
  };
  return {first(stage), first(stage + 1)};
}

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

std::vector<Pass> PipelineSchedule::timeline(int64_t microbatches, bool with_backwards) const {
  std::vector<std::deque<Pass>> left(ranks_);
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    std::ranges::copy_if(passes(rank, microbatches), std::back_inserter(left[rank]),
                         [&](const Pass& pass) { return with_backwards || !pass.is_backward; });
  }
  std::vector<Pass> all;
  std::map<Pass, int64_t> ends;
  std::vector<int64_t> clocks(ranks_);
  const auto advance = [&](int64_t rank) {
    if (left[rank].empty()) return false;
    const Pass pass = left[rank].front();
    if (pass.source() >= 0 && pass.source() < num_stages()) {
      const auto input = ends.find({pass.is_backward, pass.source(), pass.microbatch});
      if (input == ends.end()) return false;
      clocks[rank] = std::max(clocks[rank], input->second);
    }
    ends[pass] = clocks[rank] += pass.is_backward ? 2 : 1;
    all.push_back(pass);
    left[rank].pop_front();
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int64_t rank = 0; rank < ranks_; ++rank) moved |= advance(rank);
  }
  // At one time, even ranks send first and odd ones next, so that no chain of messages forms.
  std::ranges::sort(all, {}, [&](const Pass& pass) {
    return std::tuple(ends.at(pass), pass.stage % ranks_ % 2, pass.stage);
  });
  return all;
}

void run_pipeline(const PipelineSchedule& schedule, const Group& group, int64_t microbatches,
                  const StageWork& work) {
  Links links(schedule, group);
  std::map<std::pair<int64_t, int64_t>, std::pair<Tensor, StageWork::Result>> unfinished;
  for (const Pass& pass : schedule.timeline(microbatches, bool(work.backward))) {
    const auto has_backward = [&](int64_t stage) {
      return work.backward && stage >= work.first_trained_stage;
    };
    if (pass.is_backward && !has_backward(pass.stage)) continue;
    const bool sends = !pass.is_backward || has_backward(pass.target());
    if (sends && links.is_here(pass.target())) links.expect(pass, work.make_buffer());
    if (!links.is_here(pass.stage)) continue;
    const Tensor received = links.receive(pass);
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
      if (sends) links.send(pass, input.grad());
    } else {
      const Tensor input = received.defined()
                               ? received.detach().requires_grad_(has_backward(pass.source()))
                               : received;
      const StageWork::Result result = work.forward(pass, input);
      links.send(pass, result.x);
      if (has_backward(pass.stage)) unfinished[key] = {input, result};
    }
  }
  links.finish();
}

}  // namespace switchyard::parallel
