// The other tests mean something only if the stand-in notices mistakes.
#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <thread>

#include "kernels/gpu/nvrtc.h"
#include "tests/cuda/steps.h"

namespace switchyard::test {
namespace {

constexpr const char* kFillSource = R"cpp(
  extern "C" __global__ void __launch_bounds__(128) fill(int value, int* out) {
    *out = value;
  }
)cpp";

template <typename Status>
void expect_refusal(Status status, const char* reason) {
  EXPECT_NE(status, Status{});
  EXPECT_THAT(stand_in::take_journal().refusals, ElementsAre(HasSubstr(reason)));
  cudaGetLastError();
}

class StandIn : public ::testing::Test {
 protected:
  static constexpr size_t kBytes = 1024;

  void SetUp() override {
    ASSERT_EQ(cudaMalloc(&memory_, kBytes), cudaSuccess);
    ASSERT_EQ(cudaStreamCreateWithPriority(&stream_, 0, 0), cudaSuccess);
    ASSERT_EQ(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), cudaSuccess);
    ASSERT_EQ(cuModuleLoadData(&module_, kernels::compile_cubin(kFillSource, 90).data()),
              CUDA_SUCCESS);
    ASSERT_EQ(cuModuleGetFunction(&fill_, module_, "fill"), CUDA_SUCCESS);
    stand_in::take_journal();
  }
  void TearDown() override { cudaFree(memory_); }

  CUresult fill(void* out, unsigned blocks = 1, unsigned threads = 1, unsigned shared = 0) const {
    int value = 1;
    void* arguments[] = {&value, static_cast<void*>(&out)};
    return cuLaunchKernel(fill_, blocks, 1, 1, threads, 1, 1, shared, nullptr, arguments, nullptr);
  }

  void* memory_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  CUmodule module_ = nullptr;
  CUfunction fill_ = nullptr;
};

TEST_F(StandIn, RefusesALaunchThatAGpuWould) {
  EXPECT_EQ(fill(memory_, INT32_MAX, 128, 48 << 10), CUDA_SUCCESS);
  expect_refusal(fill(memory_, 0), "its grid");
  expect_refusal(fill(memory_, 1, 129), "more than 128 threads");
  expect_refusal(fill(memory_, 1, 1, (48 << 10) + 1), "shared memory");
  int on_the_host = 0;
  expect_refusal(fill(&on_the_host), "not within an allocation");
  std::thread([&] { expect_refusal(fill(memory_), "no context"); }).join();
}

TEST_F(StandIn, RefusesAKernelThatTheCubinLacksAndACubinForAnotherGpu) {
  expect_refusal(cuModuleGetFunction(&fill_, module_, "fil"), "no kernel fil");
  expect_refusal(cuModuleLoadData(&module_, kernels::compile_cubin(kFillSource, 80).data()),
                 "sm_80");
}

TEST_F(StandIn, RefusesWhatLeavesAnAllocationOrExceedsTheGpu) {
  std::vector<char> host(kBytes + 1);
  const auto fetch = [&](size_t size) {
    return cudaMemcpyAsync(host.data(), memory_, size, cudaMemcpyDeviceToHost, nullptr);
  };
  EXPECT_EQ(fetch(kBytes), cudaSuccess);
  EXPECT_TRUE(stand_in::take_journal().copies.at(0).is_pageable);
  expect_refusal(fetch(kBytes + 1), "not within an allocation");
  void* all = nullptr;
  EXPECT_EQ(cudaMalloc(&all, stand_in::kMemoryBytes), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
}

TEST_F(StandIn, RefusesDeadStreamsAndEvents) {
  cudaStreamDestroy(stream_);
  expect_refusal(cudaEventRecord(event_, stream_), "stream was never created, or");
  cudaEventDestroy(event_);
  expect_refusal(cudaStreamWaitEvent(nullptr, event_), "event was never created, or");
}

TEST_F(StandIn, RefusesAMatrixThatIsMisdescribed) {
  cublasHandle_t blas = nullptr;
  cublasCreate(&blas);
  const auto multiply = [&, x = static_cast<float*>(memory_)](int side, int leading) {
    const float one = 1;
    return cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &one, x, leading, x,
                       leading, &one, x, leading);
  };
  EXPECT_EQ(multiply(16, 16), CUBLAS_STATUS_SUCCESS);
  expect_refusal(multiply(16, 15), "leading dimension");
  expect_refusal(multiply(16, 17), "not within an allocation");
}

TEST_F(StandIn, RefusesToUseACollectivesResultBeforeWaitingForIt) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm = nullptr;
  ASSERT_EQ(ncclCommInitRankConfig(&comm, 2, {}, 0, &config), ncclSuccess);
  cudaEventRecord(event_, stream_);
  ASSERT_EQ(ncclAllReduce(memory_, memory_, 4, ncclFloat, ncclSum, comm, stream_), ncclSuccess);
  cudaStreamWaitEvent(nullptr, event_);  // That was recorded too early.
  expect_refusal(fill(memory_), "has not waited");
  cudaEventRecord(event_, stream_);
  EXPECT_EQ(cudaEventQuery(event_), cudaErrorNotReady);
  cudaStreamWaitEvent(nullptr, event_);
  EXPECT_EQ(cudaEventQuery(event_), cudaSuccess);
  EXPECT_EQ(fill(memory_), CUDA_SUCCESS);
}

}  // namespace
}  // namespace switchyard::test
