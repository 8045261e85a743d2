#include "tests/gpu/block_threads.h"

#include <fmt/format.h>

#include "compile/codegen/kernel_cache.h"
#include "kernels/gpu/nvrtc.h"

namespace switchyard::test {
namespace {

// What CUDA gives a kernel. Our shuffles are made by whole blocks, so one counts as a barrier.
constexpr const char* kRuntime = R"cpp(
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

  static struct {
    unsigned x;
  } threadIdx, blockIdx, gridDim;

  namespace host {
  constexpr unsigned kThreads = 256;
  static jmp_buf scheduler, threads[kThreads];
  static bool is_waiting, has_stack;
  static void (*kernel)(void**);
  static void** arguments;

  // swapcontext would make a system call each time.
  static void pause() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
  }

  // Returns whether the thread stopped at a barrier. One that has finished starts the kernel again.
  static bool resume(unsigned thread) {
    static char stacks[kThreads][1 << 15];
    static bool exists[kThreads];
    static ucontext_t start;
    threadIdx.x = thread;
    is_waiting = false;
    has_stack = true;
    if (!_setjmp(scheduler)) {
      if (exists[thread]) _longjmp(threads[thread], 1);
      exists[thread] = true;
      getcontext(&start);
      start.uc_stack = {.ss_sp = stacks[thread], .ss_size = sizeof stacks[thread]};
      makecontext(
          &start,
          [] {
            for (;; pause()) kernel(arguments);
          },
          0);
      setcontext(&start);
    }
    has_stack = false;
    return is_waiting;
  }

  // Odd blocks run their threads backwards, so that a missing barrier shows either way.
  static void run_block() {
    const unsigned flip = blockIdx.x % 2 * (kThreads - 1);
    for (bool first = true, waiting = true; waiting; first = false) {
      waiting = resume(flip);
      for (unsigned turn = 1; turn < kThreads; ++turn) {
        if (first && !waiting) {
          threadIdx.x = turn ^ flip;
          kernel(arguments);
        } else if (resume(turn ^ flip) != waiting) {
          __builtin_trap();  // Only some threads reached a barrier.
        }
      }
    }
  }

  template <class... Parameters>
  void call(void (*function)(Parameters...), void** values) {
    struct InOrder {  // Braces evaluate from left to right.
      InOrder(void (*f)(Parameters...), Parameters... given) { f(given...); }
    };
    InOrder{function, *static_cast<Parameters*>(*values++)...};
  }

  template <auto kFunction>
  void launch(long long blocks, void** values) {
    kernel = [](void** given) { call(kFunction, given); };
    arguments = values;
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
  }
  }  // namespace host

  static void __trap() { __builtin_trap(); }
  static void __syncthreads() {
    if (!host::has_stack) __trap();
    host::is_waiting = true;
    host::pause();
  }
  template <class T>
  static T __shfl_xor_sync(unsigned, T x, int step) {
    static T values[2][host::kThreads];  // Two, since a thread may be one shuffle ahead.
    static unsigned char counts[host::kThreads];
    T* const now = values[counts[threadIdx.x]++ % 2];
    now[threadIdx.x] = x;
    __syncthreads();
    return now[threadIdx.x ^ step];
  }
  static unsigned short host_to_bfloat16(float x) {
    const unsigned b = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7FC0 : (b + 0x7FFF + (b >> 16 & 1)) >> 16;
  }
)cpp";

std::string entry_points(std::string_view source) {
  constexpr std::string_view kMark = "KERNEL ";
  std::string code;
  for (size_t at = 0; (at = source.find(kMark, at)) != std::string_view::npos;) {
    at += kMark.size();
    code += fmt::format(
        "extern \"C\" void run_{0}(i64 n, void** a) {{ host::launch<kernels::{0}>(n, a); }}\n",
        source.substr(at, source.find('(', at) - at));
  }
  return code;
}

class HostThreads final : public kernels::Gpu {
 public:
  HostThreads() : Gpu({"simulated GPU", "0", 90, int64_t{16} << 30}) {}

  kernels::GpuModule load(const std::string& source) override {
    const std::string whole = std::string(kernels::gpu_prelude()) + source;
    if (kernels::why_no_nvrtc().empty()) kernels::compile_cubin(whole, info.capability);
    const compile::KernelLibrary library(
        kRuntime + whole + entry_points(source),
        {"-O0", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fno-gnu-unique",
         "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"});
    return [this, library](const std::string& name) {
      const auto run = reinterpret_cast<void (*)(int64_t, void**)>(library.find("run_" + name));
      return [this, library, run](int64_t blocks, void** arguments) {
        TORCH_CHECK(blocks > 0, "a launch needs at least one block");
        const std::scoped_lock one_at_a_time(mutex_);
        run(blocks, arguments);
      };
    };
  }

  int64_t peak_bytes() const override { return 0; }

 private:
  std::mutex mutex_;
};

}  // namespace

kernels::Gpu& host_threads() {
  static auto* const gpu = new HostThreads;
  return *gpu;
}

}  // namespace switchyard::test
