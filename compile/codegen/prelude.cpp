#include "compile/codegen/prelude.h"

namespace switchyard::compile {
namespace {

constexpr const char* kCpu = R"cpp(
  using i64 = __INT64_TYPE__;
  using u32 = __UINT32_TYPE__;
  using u64 = __UINT64_TYPE__;
#define INLINE static inline __attribute__((always_inline))

  // Types as stored, named as in ATen.
  using Float = float;
  using Double = double;
  using Long = i64;
  using Bool = unsigned char;
  enum class BFloat16 : unsigned short {};
  enum class Half : unsigned short {};

  template <class To, class From>
  INLINE To bits(From x) {
    return __builtin_bit_cast(To, x);
  }
  // Compilers turn a chain of `c ? a : b` into branches, and may then not vectorise the loop.
  INLINE u32 select(bool c, u32 a, u32 b) { return (a & -u32(c)) | (b & (u32(c) - 1)); }
  INLINE i64 select(bool c, i64 a, i64 b) { return (a & -i64(c)) | (b & (i64(c) - 1)); }
  INLINE bool select(bool c, bool a, bool b) { return (c & a) | (!c & b); }
  INLINE float select(bool c, float a, float b) {
    return bits<float>(select(c, bits<u32>(a), bits<u32>(b)));
  }
  INLINE double select(bool c, double a, double b) {
    return bits<double>(select(c, bits<i64>(a), bits<i64>(b)));
  }

  template <class T>
  INLINE T load(T x) {
    return x;
  }
  template <class T, class V>
  INLINE void store(T& to, V x) {
    to = x;
  }

  INLINE float load(BFloat16 x) { return bits<float>(u32(x) << 16); }
  // Every statement has rounded its value already.
  INLINE void store(BFloat16& to, float x) { to = BFloat16(bits<u32>(x) >> 16); }

  // Scaling by 2^112 moves between the two exponent biases, subnormals included.
  INLINE float load(Half x) {
    const u32 b = u32(x), rest = (b & 0x7FFF) << 13;
    const u32 size =
        select((b & 0x7C00) == 0x7C00, rest | 0x7F800000, bits<u32>(bits<float>(rest) * 0x1p112f));
    return bits<float>(size | (b & 0x8000) << 16);
  }
  INLINE void store(Half& to, float x) {
    const u32 b = bits<u32>(x), size = b & 0x7FFFFFFF;
    const u32 normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const u32 subnormal = bits<u32>(bits<float>(size) + 0.5f) - bits<u32>(0.5f);
    const u32 finite = select(size < 113u << 23, subnormal, normal);
    const u32 special = select(size > 0x7F800000, 0x7E00u, 0x7C00u);
    to = Half(select(size >= 143u << 23, special, finite) | (b >> 16 & 0x8000));
  }
#define FROM_BUILTIN(name, builtin)                                \
    INLINE float name(float x) { return __builtin_##builtin##f(x); } \
    INLINE double name(double x) { return __builtin_##builtin(x); }
  namespace kernels {
  // It stays in 32 bits, since narrowing and widening a vector take shuffles.
  INLINE float rounded(float x, BFloat16) {
    const u32 b = bits<u32>(x);
    return bits<float>(((b + 0x7FFF + (b >> 16 & 1)) | -u32(x != x)) & 0xFFFF0000);
  }

  FROM_BUILTIN(abs, fabs)
  FROM_BUILTIN(rint, rint)
  FROM_BUILTIN(sqrt, sqrt)
  FROM_BUILTIN(floor, floor)
  FROM_BUILTIN(ceil, ceil)

  // e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its Taylor series: within 2 ulp. Results
  // below the smallest normal float are 0, since subnormals are slow on many processors.
  INLINE float exp(float x) {
    const float clamped = select(x < -87.4f, -87.4f, select(x > 88.8f, 88.8f, x));
    const float shifted = clamped * 1.44269504f + 0x1.8p23f;
    const float n = shifted - 0x1.8p23f;
    const float r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;
    const float r2 = r * r;
    const float tail = (0.5f + r * (1.0f / 6)) + r2 * ((1.0f / 24 + r * (1.0f / 120)) +
                                                       r2 * (1.0f / 720 + r * (1.0f / 5040)));
    const float power = 1 + (r + r2 * tail);
    // 2^128 is not a float, so a positive n gives up one doubling and gets it back.
    const u32 exponent = bits<u32>(shifted) + select(n > 0, 126u, 127u);
    return select(x < -87.33f, 0.0f, select(n > 0, power + power, power)) *
           bits<float>(exponent << 23);
  }

  // x = 2^n m with m within a factor sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)).
  INLINE float log(float x) {
    const bool subnormal = x < 0x1p-126f;
    const u32 shifted = bits<u32>(select(subnormal, x * 0x1p23f, x)) - 0x3F3504F3;
    const float n = float(int(shifted) >> 23) - select(subnormal, 23.0f, 0.0f);
    const float m = bits<float>((shifted & 0x7FFFFF) + 0x3F3504F3);
    const float s = (m - 1) / (m + 1), z = s * s;
    const float tail = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    const float y = n * 0.693359375f + ((m - 1) - (s * ((m - 1) - tail) + n * 2.12194440e-4f));
    const float special = select(x == 0, -__builtin_inff(), select(x < 0, __builtin_nanf(""), x));
    return select((x > 0) & (x < __builtin_inff()), y, special);
  }

  // Near 0, where the closed forms below would cancel, these two use their Taylor series.
  INLINE float tanh(float x) {
    const float z = x * x;
    const float high = 62.0f / 2835 + z * (-1382.0f / 155925 + z * (21844.0f / 6081075));
    const float near = x + x * z * (-1.0f / 3 + z * (2.0f / 15 + z * (-17.0f / 315 + z * high)));
    return select(z < 0.16f, near, __builtin_copysignf(1 - 2 / (exp(2 * abs(x)) + 1), x));
  }

  // Far from 0: Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
  INLINE float erf(float x) {
    const float z = x * x, t = 1 / (1 + 0.3275911f * abs(x));
    const float high = 1.0f / 216 + z * (-1.0f / 1320 + z * (1.0f / 9360 - z * (1.0f / 75600)));
    const float near = 1 + z * (-1.0f / 3 + z * (0.1f + z * (-1.0f / 42 + z * high)));
    const float far =
        t * (0.254829592f +
             t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return select(z < 0.64f, 1.12837917f * x * near, __builtin_copysignf(1 - far * exp(-z), x));
  }

  INLINE double exp(double x) { return __builtin_exp(x); }
  INLINE double log(double x) { return __builtin_log(x); }
  INLINE double tanh(double x) { return __builtin_tanh(x); }
  INLINE double erf(double x) { return __builtin_erf(x); }

  // A row is reduced in blocks: in lanes within a block, and for sums in double across blocks.
  constexpr i64 kBlock = 256;
  template <class Op, class T>
  INLINE double fold(double total, const T* x, i64 count) {
    i64 i = 0;
    if (count >= 8) {
      T lanes[8];
      for (; i < 8; ++i) lanes[i] = x[i];
      for (; i + 8 <= count; i += 8) {
#pragma omp simd
        for (int l = 0; l < 8; ++l) lanes[l] = Op()(lanes[l], x[i + l]);
      }
      for (int l = 0; l < 4; ++l) lanes[l] = Op()(lanes[l], lanes[l + 4]);
      const T all = Op()(Op()(lanes[0], lanes[2]), Op()(lanes[1], lanes[3]));
      total = Op()(total, double(all));
    }
    for (; i < count; ++i) total = Op()(total, double(x[i]));
    return total;
  }
  }  // namespace kernels
)cpp";

// The mathematical functions are CUDA's own.
constexpr const char* kCuda = R"cpp(
  namespace kernels {
  template <class T>
  INLINE T select(bool c, T a, T b) {
    return c ? a : b;
  }
  template <int kBuffers, int kSymbols>
  struct Arguments {
    void* buffers[kBuffers];
    i64 symbols[kSymbols];
  };
  }  // namespace kernels
)cpp";

constexpr const char* kShared = R"cpp(
  namespace kernels {
  INLINE double infinity() { return bits<double>(u64(0x7FF) << 52); }
  INLINE double not_a_number() { return bits<double>(u64(0xFFF) << 51); }
  template <class T>
  INLINE T unless(bool c, T x) {
    return select(c, T(0), x);
  }
  template <class T>
  INLINE float rounded(float x, T stored) {
    store(stored, x);
    return load(stored);
  }
  template <class T>
  INLINE float round_to(float x) {
    return rounded(x, T{});
  }

  // As in ATen, a NaN on either side wins.
  template <class A, class B>
  INLINE auto max(A a, B b) {
    using T = decltype(a + b + i64(0));
    return select((a > b) | (a != a), T(a), T(b));
  }
  template <class A, class B>
  INLINE auto min(A a, B b) {
    using T = decltype(a + b + i64(0));
    return select((a < b) | (a != a), T(a), T(b));
  }
  template <class T>
  INLINE T sign(T x) {
    return select(x > 0, T(1), select(x < 0, T(-1), T(0)));
  }
  INLINE i64 floordiv(i64 a, i64 b) {
    return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
  }

  template <class T>
  INLINE T silu_backward(T grad, T x) {
    const T s = 1 / (1 + exp(-x));
    return grad * s * (1 + x * (1 - s));
  }

  struct Sum {
    template <class T>
    T operator()(T a, T b) const {
      return a + b;
    }
  };
  struct Max {
    template <class T>
    T operator()(T a, T b) const {
      return max(a, b);
    }
  };
  struct Min {
    template <class T>
    T operator()(T a, T b) const {
      return min(a, b);
    }
  };
  }  // namespace kernels
)cpp";

}  // namespace

std::string cpu_prelude() { return std::string(kCpu) + kShared; }
std::string cuda_prelude() { return std::string(kCuda) + kShared; }

}  // namespace switchyard::compile
