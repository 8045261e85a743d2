#include "kernels/gpu/gpu.h"

namespace switchyard::kernels {

std::string_view gpu_prelude() {
  static_assert(kBlockThreads == 256);
  return R"cpp(
    using i64 = long long;
    using u64 = unsigned long long;
    constexpr int kThreads = 256;
#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(kThreads)

    // Types as stored, named as in ATen.
    using Float = float;
    using Double = double;
    using Long = i64;
    using Bool = unsigned char;
    enum class BFloat16 : unsigned short {};
    enum class Half : unsigned short {};

    namespace kernels {
    template <class To, class From>
    INLINE To bits(From x) {
      To y;
      memcpy(&y, &x, sizeof y);
      return y;
    }
    template <class T>
    INLINE T load(T x) {
      return x;
    }
    template <class T, class V>
    INLINE void store(T& to, V x) {
      to = x;
    }
    INLINE float load(BFloat16 x) { return bits<float>(unsigned(x) << 16); }

#ifdef __CUDA_ARCH__
    INLINE void store(BFloat16& to, float x) {
#if __CUDA_ARCH__ >= 800
      unsigned y;  // The form for one value runs on a slower unit.
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(x), "f"(0.0f));
      to = BFloat16(y >> 16);
#else
      const unsigned b = bits<unsigned>(x);
      to = BFloat16(x != x ? 0x7FC0u : (b + 0x7FFF + (b >> 16 & 1)) >> 16);
#endif
    }
    INLINE float load(Half x) {
      float y;
      asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"((unsigned short)x));
      return y;
    }
    INLINE void store(Half& to, float x) {
      unsigned short y;
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
      to = Half(y);
    }
#else  // A host compiler, standing in for a card.
    INLINE void store(BFloat16& to, float x) { to = BFloat16(host_to_bfloat16(x)); }
    INLINE float load(Half x) { return bits<_Float16>(x); }
    INLINE void store(Half& to, float x) { to = bits<Half>(_Float16(x)); }
#endif

    // W neighbours, which move between memory and registers in accesses of up to 16 bytes.
    template <class T, int W>
    struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Pack {
      T at[W];
    };
    template <int W, class T>
    INLINE Pack<T, W> read(const T* from) {
      return *reinterpret_cast<const Pack<T, W>*>(from);
    }
    template <int W, class T>
    INLINE void write(T* to, const Pack<T, W>& pack) {
#ifdef __CUDA_ARCH__
      // The compiler splits the store of a pack that it has put together from 16-bit pieces.
      if constexpr (sizeof pack == 16) {
        const auto words = bits<Pack<unsigned, 4>>(pack);
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                     "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3])
                     : "memory");
        return;
      }
#endif
      *reinterpret_cast<Pack<T, W>*>(to) = pack;
    }
    // Whether none of the addresses is off a 16-byte boundary.
    template <class... T>
    INLINE bool aligned(const T*... pointers) {
      return (u64(0) | ... | reinterpret_cast<u64>(pointers)) % 16 == 0;
    }

    template <int W>
    struct Width {
      static constexpr int value = W;
    };
    template <class T>
    constexpr int kFullPack = 16 / sizeof(T);
    // Shares `count` elements among `threads`, as body(Width<W>(), index): in full packs if `packs`
    // allows, and the rest one by one.
    template <class T, class Body>
    INLINE void for_packs(bool packs, i64 count, i64 thread, i64 threads, Body body) {
      constexpr int W = kFullPack<T>;
      const i64 packed = packs ? count / W * W : 0;
      for (i64 at = thread * W; at < packed; at += threads * W) body(Width<W>(), at);
      for (i64 at = packed + thread; at < count; at += threads) body(Width<1>(), at);
    }

    INLINE i64 thread_index() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
    INLINE i64 thread_count() { return i64(gridDim.x) * kThreads; }

    // Folds the values of each run of L threads in a fixed order, and gives all of them the result.
    // L is a power of two, and every thread of the block must make the call.
    template <int L, class T, class Op>
    INLINE T across(T x, Op op) {
#pragma unroll
      for (int step = 1; step < L && step < 32; step *= 2)
        x = op(x, __shfl_xor_sync(0xFFFFFFFF, x, step));
      if constexpr (L > 32) {
        __shared__ T of_warp[kThreads / 32];
        __syncthreads();  // An earlier call may still be reading.
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
        __syncthreads();
        const int first = threadIdx.x / L * (L / 32);
        x = of_warp[first];
#pragma unroll
        for (int warp = 1; warp < L / 32; ++warp) x = op(x, of_warp[first + warp]);
      }
      return x;
    }
    }  // namespace kernels
  )cpp";
}

}  // namespace switchyard::kernels
