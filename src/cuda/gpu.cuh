// What the current GPU can do, and how kernels are therefore launched on it.
#pragma once

#include <atomic>

#include "cuda/launch.cuh"

namespace dropblock::cuda {

// See ForceStrategy.
enum class Strategy { kAuto, kSerial, kSmallTiles, kLittleMemory, kTwoLaunches };
inline std::atomic<Strategy> strategy{Strategy::kAuto};

// Never launched. Its attributes tell which architecture's code the driver has picked.
__global__ void Probe() {}

struct Gpu {
  int device = -1;
  int multiprocessors;
  int threads;         // that a multiprocessor holds at once
  int shared_bytes;    // of a multiprocessor
  int reserved_bytes;  // of those, what the driver takes for each thread block
  bool can_overlap;
};

// MXNet's worker threads each stay with one GPU, so this asks once per thread.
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
    // The code in use decides, not the card: Hopper may be running PTX for an older one.
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, Probe));
    gpu.can_overlap = code.ptxVersion >= 90;
    known = gpu;
  }
  return known;
}

inline Launcher InOrder(void* stream) { return {static_cast<cudaStream_t>(stream), false}; }

// A call's first kernel may have this only if it begins with AwaitPrevious.
inline Launcher Overlapping(void* stream) {
  return {static_cast<cudaStream_t>(stream),
          CurrentGpu().can_overlap && strategy != Strategy::kSerial};
}

inline void Clear(void* array, size_t bytes, void* stream) {
  Check(cudaMemsetAsync(array, 0, bytes, InOrder(stream).stream));
}

}  // namespace dropblock::cuda
