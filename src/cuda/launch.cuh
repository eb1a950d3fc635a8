// Launching kernels, and the primitives that differ between GPU generations.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/problem.h"

namespace dropblock::cuda {

inline void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  const bool unsupported = error == cudaErrorNoKernelImageForDevice ||
                           error == cudaErrorInsufficientDriver ||
                           error == cudaErrorUnsupportedPtxVersion;
  throw std::runtime_error(
      std::string("CUDA reports: ") + cudaGetErrorString(error) +
      (unsupported
           ? ". This build does not cover the card or its driver. Put an nvcc that does first on "
             "PATH, and run pip install --force-reinstall --no-deps --no-cache-dir on "
             "mxnet_dropblock's source. python -m mxnet_dropblock doctor says more"
           : ""));
}

// Where kernels go. From Hopper on, one may start while its predecessor still runs.
struct Queue {
  cudaStream_t stream;
  bool overlap;

  // With `overlap`, the kernel must call AwaitPrevious before it reads its predecessor's results.
  template <typename... Parameters, typename... Arguments>
  void Launch(void (*kernel)(Parameters...), uint32_t blocks, uint32_t threads, size_t shared_bytes,
              const Arguments&... arguments) const {
#if CUDART_VERSION >= 11080
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream, &early, overlap};
    Check(cudaLaunchKernelEx(&config, kernel, arguments...));
#else
    kernel<<<blocks, threads, shared_bytes, stream>>>(arguments...);
    Check(cudaGetLastError());
#endif
  }
};

__device__ __forceinline__ void LetNextStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void FetchIntoL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The sum over a block of whole warps, for all its threads. `*shared` must be zero, behind a
// barrier.
__device__ __forceinline__ uint32_t SumOverBlock(uint32_t value, uint32_t* shared) {
#if __CUDA_ARCH__ >= 800
  value = __reduce_add_sync(~0u, value);
#else
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
#endif
  if (threadIdx.x % 32 == 0) atomicAdd(shared, value);
  __syncthreads();
  return *shared;
}

// Calls `function` with a value of the element type.
template <typename Function>
void WithType(DType dtype, Function function) {
  if (dtype == DType::kFloat16) return function(__half());
  if (dtype == DType::kFloat32) return function(float());
  return function(double());
}

}  // namespace dropblock::cuda
