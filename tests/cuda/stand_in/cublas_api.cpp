// cuBLAS's matmuls, with the checks that its manual lists. The real library cannot start without a
// driver, but cuBLASLt's descriptors need none, and are the real ones. A real function that
// takes a handle would crash on one of these, so each that LibTorch calls for Switchyard is here.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>

#include "tests/cuda/stand_in/calls.h"
#include "tests/cuda/stand_in/gpus.h"
#include "tests/cuda/stand_in/streams.h"

using namespace switchyard::stand_in;

namespace {

template <typename Body>
cublasStatus_t cublas_call(const char* function, const Body& body) {
  return serve(function, CUBLAS_STATUS_INVALID_VALUE, body);
}

struct Blas {
  static constexpr const char* kName = "cuBLAS handle";
  int gpu;
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t scalars = CUBLAS_POINTER_MODE_HOST;
};
using BlasHandles = Handles<cublasHandle_t, Blas>;

Dtype dtype_of(cudaDataType type) {
  switch (type) {
    case CUDA_R_16F:
      return Dtype::kHalf;
    case CUDA_R_16BF:
      return Dtype::kBFloat16;
    case CUDA_R_32F:
      return Dtype::kFloat;
    case CUDA_R_64F:
      return Dtype::kDouble;
    default:
      throw Refusal("the stand-in does not know this dtype");
  }
}

int64_t size_of(Dtype dtype) {
  return dtype == Dtype::kDouble ? 8 : dtype == Dtype::kFloat ? 4 : 2;
}

// A batch of column-major matrices.
struct Matrices {
  const void* start;
  cudaDataType type;
  int64_t leading;
  int64_t stride = 0;
  cublasOperation_t operation = CUBLAS_OP_N;

  // The sides are those after the operation.
  Bytes memory(int64_t rows, int64_t columns, int64_t batch) const {
    if (operation != CUBLAS_OP_N) std::swap(rows, columns);
    const int64_t element = size_of(dtype_of(type));
    demand(rows >= 0 && columns >= 0 && batch >= 0, "a size is negative");
    demand(leading >= std::max<int64_t>(rows, 1), "a leading dimension is {}, for {} rows", leading,
           rows);
    demand(Bytes(start, 0).first % element == 0, "a matrix is not aligned to its elements");
    if (rows * columns * batch == 0) return {start, 0};
    return {start,
            static_cast<size_t>(((batch - 1) * stride + (columns - 1) * leading + rows) * element)};
  }
};

struct Gemm {
  int64_t m, n, k;
  Matrices a, b, c;
  const void* beta;
  int64_t batch = 1;
};

void queue_gemm(const Gemm& gemm, int gpu, cudaStream_t stream, bool may_reduce_narrowly) {
  const auto& [m, n, k, a, b, c, beta, batch] = gemm;
  const Dtype operands = dtype_of(a.type);
  const Dtype result = dtype_of(c.type);
  demand(gpu == runtime_gpu(), "the handle is of another GPU");
  demand(a.type == b.type &&
             (result == operands || (result == Dtype::kFloat && size_of(operands) == 2)),
         "no matmul takes this combination of dtypes");
  const Accesses accesses{{a.memory(m, k, batch), b.memory(k, n, batch)}, {c.memory(m, n, batch)}};
  the<Journal>().matmuls.push_back({m, n, k, operands, result,
                                    result == Dtype::kDouble ? *static_cast<const double*>(beta)
                                                             : *static_cast<const float*>(beta),
                                    may_reduce_narrowly && size_of(result) == 2,
                                    queue_work(stream, gpu, accesses)});
}

cublasStatus_t gemm_call(const char* function, cublasHandle_t handle, const Gemm& gemm) {
  return cublas_call(function, [&] {
    const Blas& blas = the<BlasHandles>()[handle];
    queue_gemm(gemm, blas.gpu, blas.stream,
               (blas.math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == 0);
  });
}

template <typename Value, typename Descriptor, typename Name>
Value lt_attribute(cublasStatus_t (*get)(Descriptor, Name, void*, size_t, size_t*),
                   Descriptor descriptor, Name name) {
  Value value{};
  size_t written = 0;
  demand(get(descriptor, name, &value, sizeof value, &written) == CUBLAS_STATUS_SUCCESS,
         "a descriptor is not valid");
  return value;
}

struct LtMatrices : Matrices {
  LtMatrices(const void* first, cublasLtMatrixLayout_t layout,
             int32_t transposition = CUBLAS_OP_N) {
    const auto wide = [&](cublasLtMatrixLayoutAttribute_t name) {
      return lt_attribute<int64_t>(cublasLtMatrixLayoutGetAttribute, layout, name);
    };
    const auto narrow = [&](cublasLtMatrixLayoutAttribute_t name) {
      return lt_attribute<int32_t>(cublasLtMatrixLayoutGetAttribute, layout, name);
    };
    start = first;
    type = static_cast<cudaDataType>(narrow(CUBLASLT_MATRIX_LAYOUT_TYPE));
    leading = wide(CUBLASLT_MATRIX_LAYOUT_LD);
    stride = wide(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    operation = static_cast<cublasOperation_t>(transposition);
    rows = wide(CUBLASLT_MATRIX_LAYOUT_ROWS);
    columns = wide(CUBLASLT_MATRIX_LAYOUT_COLS);
    batch = narrow(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    if (operation != CUBLAS_OP_N) std::swap(rows, columns);
  }

  int64_t rows, columns, batch;
};

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return cublas_call(__func__, [&] { *handle = the<BlasHandles>().add({runtime_gpu()}); });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return cublas_call(__func__, [&] { the<BlasHandles>().remove(handle); });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return cublas_call(__func__, [&] { the<BlasHandles>()[handle].stream = stream; });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* start, size_t size) {
  return cublas_call(__func__, [&] {
    demand(Bytes(start, 0).first % 256 == 0, "the workspace is not aligned to 256 bytes");
    check_allocated({start, size}, the<BlasHandles>()[handle].gpu);
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
  return cublas_call(__func__, [&] { the<BlasHandles>()[handle].math = math; });
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* math) {
  return cublas_call(__func__, [&] { *math = the<BlasHandles>()[handle].math; });
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  return cublas_call(__func__, [&] { the<BlasHandles>()[handle].scalars = mode; });
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return cublas_call(__func__, [&] { *mode = the<BlasHandles>()[handle].scalars; });
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a,
                                          cublasOperation_t op_b, int m, int n, int k, const void*,
                                          const void* a, cudaDataType a_type, int lda,
                                          long long a_stride, const void* b, cudaDataType b_type,
                                          int ldb, long long b_stride, const void* beta, void* c,
                                          cudaDataType c_type, int ldc, long long c_stride,
                                          int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm_call(
      __func__, handle,
      {m, n, k, Matrices{a, a_type, lda, a_stride, op_a}, Matrices{b, b_type, ldb, b_stride, op_b},
       Matrices{c, c_type, ldc, c_stride}, beta, batch});
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                    b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a,
                                         cublasOperation_t op_b, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long a_stride, const float* b, int ldb,
                                         long long b_stride, const float* beta, float* c, int ldc,
                                         long long c_stride, int batch) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, CUDA_R_32F, lda,
                                    a_stride, b, CUDA_R_32F, ldb, b_stride, beta, c, CUDA_R_32F,
                                    ldc, c_stride, batch, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                           int m, int n, int k, const float* alpha, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta,
                                   c, ldc, 0, 1);
}

// It touches the same memory as a matmul that adds the triangle times `b` to `b`.
cublasStatus_t cublasStrsm(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t,
                           cublasOperation_t op, cublasDiagType_t, int m, int n, const float* alpha,
                           const float* a, int lda, float* b, int ldb) {
  return side == CUBLAS_SIDE_LEFT
             ? cublasSgemm(handle, op, CUBLAS_OP_N, m, n, m, alpha, a, lda, b, ldb, alpha, b, ldb)
             : cublasSgemm(handle, CUBLAS_OP_N, op, m, n, n, alpha, b, ldb, a, lda, alpha, b, ldb);
}

// Only a kernel could read the lists of matrices.
cublasStatus_t cublasStrsmBatched(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t,
                                  cublasOperation_t, cublasDiagType_t, int m, int n, const float*,
                                  const float* const* a, int lda, float* const* b, int ldb,
                                  int batch) {
  return cublas_call(__func__, [&] {
    demand(lda >= (side == CUBLAS_SIDE_LEFT ? m : n) && ldb >= m,
           "a leading dimension is too small");
    const Blas& blas = the<BlasHandles>()[handle];
    const size_t bytes = batch * sizeof(float*);
    queue_work(blas.stream, blas.gpu,
               {{{static_cast<const void*>(a), bytes}, {static_cast<const void*>(b), bytes}}, {}});
  });
}

// LibTorch has the result written to the device, so it is a matmul of a row and a column.
cublasStatus_t cublasSdot(cublasHandle_t handle, int n, const float* x, int x_step, const float* y,
                          int y_step, float* result) {
  const float one = 1;
  const float zero = 0;
  return cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_T, 1, 1, n, &one, x, x_step, y, y_step, &zero,
                     result, 1);
}

// The one algorithm has the preference's reduction schemes in its first word.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  return cublas_call(__func__, [&] {
    results[0] = {};
    results[0].algo.data[0] =
        lt_attribute<uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference,
                               CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
    *count = 1;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t how, const void*,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_size, cudaStream_t stream) {
  constexpr uint64_t kNarrowSchemes =
      CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
  return cublas_call(__func__, [&] {
    const auto transposition = [&](cublasLtMatmulDescAttributes_t name) {
      return lt_attribute<int32_t>(cublasLtMatmulDescGetAttribute, how, name);
    };
    const LtMatrices left(a, a_layout, transposition(CUBLASLT_MATMUL_DESC_TRANSA));
    const LtMatrices right(b, b_layout, transposition(CUBLASLT_MATMUL_DESC_TRANSB));
    const LtMatrices out(d, d_layout);
    demand(left.rows == out.rows && right.columns == out.columns && left.columns == right.rows,
           "the matrices' sides do not agree");
    check_allocated({workspace, workspace_size}, runtime_gpu());
    queue_gemm({out.rows, out.columns, left.columns, left, right, out, beta, out.batch},
               runtime_gpu(), stream, (algorithm->data[0] & kNarrowSchemes) != 0);
  });
}

}  // extern "C"
