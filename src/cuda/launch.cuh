// Launching kernels, and the primitives that differ between GPU generations.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/dtype.h"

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
           ? ". This build of mxnet_dropblock does not support the GPU or its driver. Put an nvcc "
             "that supports both first on PATH, and run pip install --force-reinstall --no-deps "
             "--no-cache-dir on mxnet_dropblock's source. For details, run python -m "
             "mxnet_dropblock doctor"
           : ""));
}

// Launches kernels on a stream. On Hopper and later GPUs, `overlap` lets a kernel start while the
// previous kernel still runs.
struct Launcher {
  cudaStream_t stream;
  bool overlap;

  // With `overlap`, the kernel must call AwaitPrevious before it reads its predecessor's results.
  template <typename... Parameters, typename... Arguments>
  void Launch(void (*kernel)(Parameters...), uint32_t thread_blocks, uint32_t threads,
              size_t shared_bytes, const Arguments&... arguments) const {
#if CUDART_VERSION >= 11080
    // Only an overlapping launch uses cudaLaunchKernelEx, which drivers before 510 lack. Those
    // drivers support no card on which kernels can overlap.
    if (overlap) {
      cudaLaunchAttribute early{};
      early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      early.val.programmaticStreamSerializationAllowed = 1;
      const cudaLaunchConfig_t config{thread_blocks, threads, shared_bytes, stream, &early, 1};
      return Check(cudaLaunchKernelEx(&config, kernel, arguments...));
    }
#endif
    kernel<<<thread_blocks, threads, shared_bytes, stream>>>(arguments...);
    Check(cudaGetLastError());
  }
};

// Lets the next kernel start, if it was launched with `overlap`.
__device__ __forceinline__ void LetNextStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the previous kernel has finished, and its writes are visible.
__device__ __forceinline__ void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void FetchIntoL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Returns the sum of `value` over the thread block, in every thread. The thread block must consist
// of whole warps. The caller must first set `*shared` to zero, and then pass a barrier.
__device__ __forceinline__ uint32_t SumOverThreadBlock(uint32_t value, uint32_t* shared) {
#if __CUDA_ARCH__ >= 800
  value = __reduce_add_sync(~0u, value);
#else
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
#endif
  if (threadIdx.x % 32 == 0) atomicAdd(shared, value);
  __syncthreads();
  return *shared;
}

template <typename Function>
void WithType(DType dtype, Function function) {
  WithElementType<__half>(dtype, function);
}

}  // namespace dropblock::cuda
