#include "trainer/checkpoint/state.h"

#include <bit>

#include "formats/mapped_tensor.h"
#include "kernels/gpu/pinned.h"
#include "trainer/checkpoint/checkpoint_files.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;

// 16 MiB. A power of two, since LibTorch rounds pinned memory up to one.
constexpr int64_t kSlabElements = 1 << 22;

Tensor make_slab(int64_t elements, at::Device device) {
  const int64_t size = std::min(elements, kSlabElements);
  return kernels::pinned(at::empty({size}, at::TensorOptions(at::kCPU).dtype(at::kFloat)), device);
}

}  // namespace

int64_t count_elements(const State& state) {
  int64_t count = 0;
  for (const HeldSlice& slice : state) count += slice.count;
  return count;
}

HeldSlice HeldSlice::of(const char* kind, const nn::Piece& piece, Tensor values) {
  const nn::Parameter& slot = *piece.parameter.slot;
  return {{.tensor = kind + piece.parameter.name,
           .shape = slot.whole_sizes(),
           .dim = slot.split_dim(),
           .first = slot.first_index(),
           .length = slot->size(slot.split_dim()),
           .begin = piece.begin,
           .count = piece.values.numel()},
          std::move(values),
          piece.is_first_copy};
}

void read_state(CheckpointReader& checkpoint, const State& state) {
  if (state.empty()) return;
  const Tensor slab = make_slab(count_elements(state), state[0].values.device());
  for (const HeldSlice& held : state) {
    if (!held.tensor.starts_with(kWeights) && !checkpoint.holds(held.tensor)) {
      held.values.zero_();  // The job has just begun to use it.
      continue;
    }
    Slice wanted = static_cast<const Slice&>(held);
    for (int64_t done = 0; done < held.count; done += wanted.count) {
      wanted.begin = held.begin + done;
      wanted.count = std::min(slab.numel(), held.count - done);
      checkpoint.read(wanted, slab.mutable_data_ptr<float>());
      held.values.narrow(0, done, wanted.count).copy_(slab.narrow(0, 0, wanted.count));
    }
  }
}

int64_t HostCopy::pinned_bytes(int64_t elements) {
  const int64_t rest = elements % kSlabElements;
  const auto last_slab = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rest)));
  return (elements - rest + (rest > 0 ? last_slab : 0)) * int64_t{sizeof(float)};
}

// Pinned memory cannot be swapped out, and the program and the file being written need some too.
bool HostCopy::has_room(int64_t pinned_bytes, int64_t host_bytes) {
  return pinned_bytes <= host_bytes / 5 * 4;
}

void HostCopy::take(const State& state, const Sink& sink) {
  auto source = state.begin();
  int64_t done = 0;  // Of that source.
  for (int64_t left = count_elements(state), index = 0; left > 0; index += sink ? 0 : 1) {
    if (index == std::ssize(slabs_)) slabs_.push_back(make_slab(left, source->values.device()));
    const Tensor slab = slabs_[index].slice(0, 0, left);
    for (int64_t filled = 0; filled < slab.numel();) {
      const int64_t count = std::min(slab.numel() - filled, source->count - done);
      slab.narrow(0, filled, count).copy_(source->values.narrow(0, done, count));
      filled += count;
      done = (done + count) % source->count;
      if (done == 0) ++source;
    }
    left -= slab.numel();
    if (sink) sink(formats::bytes_of(slab));
  }
}

void HostCopy::show(const Sink& sink) const {
  for (const Tensor& slab : slabs_) sink(formats::bytes_of(slab));
}

}  // namespace switchyard::trainer
