// Runs CUDA C++ that is compiled at run time. The hand-written kernels and the generated ones both
// come through here, so the build needs no CUDA compiler, and tests can stand in for a card.
#pragma once

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <functional>
#include <map>
#include <mutex>

namespace switchyard::kernels {

inline constexpr int64_t kBlockThreads = 256;  // Of every kernel.

// Enough for one thread per 16 bytes of `x`.
inline int64_t blocks_for_packs(const at::Tensor& x) {
  return (x.numel() * x.element_size() + 16 * kBlockThreads - 1) / (16 * kBlockThreads);
}

// Queues a kernel on its device's current stream. `arguments` point to the parameters' values.
using GpuFunction = std::function<void(int64_t blocks, void** arguments)>;
using GpuModule = std::function<GpuFunction(const std::string& kernel)>;

class Gpu {
 public:
  struct Info {
    std::string name;
    std::string uuid;
    int capability;  // 90 for sm_90.
    int64_t memory_bytes;
  };

  explicit Gpu(Info given) : info(std::move(given)) {}
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  virtual ~Gpu() = default;

  // Compiles `source` after gpu_prelude(). Throws BuildError.
  virtual GpuModule load(const std::string& source) = 0;
  virtual int64_t peak_bytes() const = 0;  // The most that this process's allocator has held.

  const Info info;
};

// Null for a device that runs no CUDA C++.
Gpu* find_gpu(at::Device device);
// The GPU's bytes, or an equal share of the machine's for each of the `ranks_here`.
int64_t memory_per_rank(at::Device device, int64_t ranks_here);
// For a device of another type than CUDA. `gpu` must outlive its kernels, or be null.
void set_gpu(at::DeviceType type, Gpu* gpu);

// The types and helpers that every kernel may use.
std::string_view gpu_prelude();

// A hand-written kernel. It is compiled when it is first launched for a device and a type.
class GpuKernel {
 public:
  // `source` defines the kernel `name`, in which `Stored` is the element type.
  GpuKernel(const char* name, const char* source) : name_(name), source_(source) {}

  // The device and the type are those of `like`. An argument is a tensor, for which the kernel gets
  // a pointer, or null if it is undefined, or else a value of exactly its parameter's type.
  template <typename... Args>
  void operator()(const at::Tensor& like, int64_t blocks, const Args&... args) {
    if (blocks == 0) return;
    RECORD_FUNCTION(name_, std::vector<c10::IValue>{for_profilers(args)...});
    [&](auto... values) {
      void* pointers[] = {static_cast<void*>(&values)...};
      function_for(like)(blocks, pointers);
    }(lower(args, like.device())...);
  }

 private:
  const void* lower(const at::Tensor& tensor, at::Device device) const;
  template <typename T>
  static T lower(const T& value, at::Device) {
    return value;
  }
  static c10::IValue for_profilers(const at::Tensor& tensor) { return tensor; }
  template <typename T>
  static c10::IValue for_profilers(const T& /*value*/) {
    return {};
  }
  const GpuFunction& function_for(const at::Tensor& like);

  const char* name_;
  const char* source_;
  std::mutex mutex_;
  std::map<std::pair<Gpu*, at::ScalarType>, GpuFunction> functions_;
};

// Whether the hand-written kernels take it: it is on a GPU, in a float type of up to 32 bits.
bool suits_gpu_kernels(const at::Tensor& x);
// Whether 16-byte accesses can start at its first element, and at every step but the innermost.
bool is_aligned(const at::Tensor& x);

}  // namespace switchyard::kernels
