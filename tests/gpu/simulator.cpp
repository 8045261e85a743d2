// The simulated GPU as a LibTorch device.
#include "tests/gpu/simulator.h"

#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include "tests/gpu/block_threads.h"

namespace switchyard::test {
namespace {

// Memory starts as NaN, and becomes NaN again when it is freed. A margin after it shows overruns.
class PoisonedAllocator final : public c10::Allocator {
 public:
  explicit PoisonedAllocator(at::Device device) : device_(device) {}

  c10::DataPtr allocate(size_t bytes) override {
    auto* block = new Block{static_cast<char*>(c10::alloc_cpu(bytes + kMargin)), bytes};
    std::memset(block->data, 0xFF, bytes);
    std::memset(block->data + bytes, kMark, kMargin);
    return {block->data, block, &release, device_};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  static constexpr size_t kMargin = 64;
  static constexpr char kMark = 0x7F;
  struct Block {
    char* data;
    size_t bytes;
  };

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (std::count(block->data + block->bytes, block->data + block->bytes + kMargin, kMark) !=
        kMargin) {
      std::fputs("a kernel wrote past the end of a tensor\n", stderr);
      std::abort();
    }
    std::memset(block->data, 0xFF, block->bytes);
    c10::free_cpu(block->data);
  }

  at::Device device_;
};

at::Tensor simulate_copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  copy_on_host(from, to, non_blocking);
  return to;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", simulate_copy);
  // Its default for other devices gives other shapes than the CPU's and CUDA's when there are no
  // rows.
  library.impl("native_layer_norm", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

void install_simulated_gpu() {
  install_host_device(*new PoisonedAllocator(host_device()), *new PoisonedAllocator(at::kCPU),
                      host_threads());
}

}  // namespace switchyard::test
