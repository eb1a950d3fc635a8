// What the current GPU can do, and how kernels are therefore launched on it.
#pragma once

#include <atomic>

#include "cuda/launch.cuh"

namespace dropblock::cuda {

// The code paths that a test can force. ForceStrategy in cuda/device.h describes them.
enum class Strategy { kAuto, kSerial, kSmallTiles, kLittleMemory, kTwoLaunches };
inline std::atomic<Strategy> strategy{Strategy::kAuto};

// This kernel is never launched. Its attributes tell which architecture's code the driver has
// picked.
__global__ void Probe() {}

struct Gpu {
  int device = -1;
  int multiprocessors;
  int threads;         // the most threads that a multiprocessor holds at once
  int shared_bytes;    // the shared memory of a multiprocessor
  int reserved_bytes;  // the shared memory that the driver takes for each thread block
  bool can_overlap;
};

// Returns the properties of the current GPU. Each of MXNet's worker threads stays with one GPU, so
// the answer is cached for each thread.
inline const Gpu& CurrentGpu() {
  thread_local Gpu known;
  Gpu gpu;
  Check(cudaGetDevice(&gpu.device));
  if (gpu.device != known.device) {
    const auto ask = [&](int* value, cudaDeviceAttr attribute) {
      Check(cudaDeviceGetAttribute(value, attribute, gpu.device));
    };
    ask(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount);
    ask(&gpu.threads, cudaDevAttrMaxThreadsPerMultiProcessor);
    ask(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    ask(&gpu.reserved_bytes, cudaDevAttrReservedSharedMemoryPerBlock);
    // Whether kernels can overlap depends on the code in use, and not on the card. A Hopper card
    // may be running PTX that was compiled for an older architecture.
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, Probe));
    gpu.can_overlap = code.ptxVersion >= 90;
    known = gpu;
  }
  return known;
}

inline Launcher InOrder(void* stream) { return {static_cast<cudaStream_t>(stream), false}; }

// Returns a launcher whose kernels may start before the previous kernel has ended, if the GPU
// supports that. The first kernel of an operator's call may be launched this way only if it begins
// with AwaitPrevious, since another operator's kernel may still be writing its inputs.
inline Launcher Overlapping(void* stream) {
  return {static_cast<cudaStream_t>(stream),
          CurrentGpu().can_overlap && strategy != Strategy::kSerial};
}

inline void Clear(void* array, size_t bytes, void* stream) {
  Check(cudaMemsetAsync(array, 0, bytes, InOrder(stream).stream));
}

}  // namespace dropblock::cuda
