// Drawing a small mask and applying it, in one kernel.
//
// A net with small maps is limited by the host, which takes longer to launch a kernel than the GPU
// takes to draw or to apply a mask. So it pays to save a launch. For a large tensor two kernels are
// faster, as the kernel that applies the mask then fills the GPU better.
#pragma once

#include "cuda/draw/draw.cuh"
#include "cuda/fused.cuh"

namespace dropblock::cuda {

static_assert(kRasterizeThreads == kApplyThreads);
constexpr uint32_t kMostCellsPerMultiprocessor = 1 << 15;
// The pass divides the tensor into parts, each of which has this many vectors for each thread.
constexpr int kPartVectors = 2;
constexpr uint32_t kPartBytes = 16 * kPartVectors * kApplyThreads;

// Runs the fused forward pass on every `step`th part of the tensor, from part `first` on.
template <typename T>
__device__ __forceinline__ void ForwardParts(const FusedForwardParams& params, uint32_t first,
                                             uint32_t step) {
  constexpr int kWidth = 16 / sizeof(T);
  const uint32_t parts = CeilDiv<uint32_t>(params.terms[0].state.cells, kPartBytes / sizeof(T));
  const bool is_first = params.activation.is_first, has_two = params.count > 1;
#pragma unroll 1
  for (uint32_t part = first; part < parts; part += step) {
    if (is_first && has_two) {
      ForwardPart<T, kWidth, kPartVectors, 2, Activates::kFirst>(params, part);
    } else if (is_first) {
      ForwardPart<T, kWidth, kPartVectors, 1, Activates::kFirst>(params, part);
    } else if (!has_two) {
      ForwardPart<T, kWidth, kPartVectors, 1, Activates::kLast>(params, part);
    } else if (params.activation.kind != Activation::kNone) {
      ForwardPart<T, kWidth, kPartVectors, 2, Activates::kLast>(params, part);
    } else {
      ForwardPart<T, kWidth, kPartVectors, 2, Activates::kNowhere>(params, part);
    }
  }
}

// Does the work of the kernels Rasterize and FusedForward in one launch. The first thread blocks to
// start each draw one tile of the mask. The other thread blocks wait until the mask is complete,
// and then apply it.
//
// CUDA does not promise that thread blocks start in the order of their indices. So each takes a
// numbered ticket as it starts, and the ticket decides its task. That way no thread block ever
// waits for another that has yet to find room on the GPU.
template <Blocks kBlocks>
__global__ void __launch_bounds__(kRasterizeThreads, kResidentTiles)
    DrawAndPass(const RasterizeJob job, const FusedForwardParams pass, Handover* handover) {
  __shared__ uint32_t launch, ticket;
  AwaitPrevious();
  if (threadIdx.x == 0) {
    const unsigned long long taken = atomicAdd(&handover->tickets, 1);
    launch = (taken >> 32) + 1, ticket = taken;
    if (ticket == gridDim.x - 1) atomicExch(&handover->tickets, uint64_t{launch} << 32);
    if (ticket >= job.tiles) {
      while (*static_cast<volatile uint32_t*>(&handover->drawn) != launch) continue;
      __threadfence();
    }
  }
  __syncthreads();
  if (ticket < job.tiles) {
    if (!RasterizeTile<kBlocks, true>(job, ticket)) return;
    __threadfence();
    atomicExch(&handover->drawn, launch);
  } else if (pass.dtype == DType::kFloat32) {
    ForwardParts<float>(pass, ticket - job.tiles, gridDim.x - job.tiles);
  } else {
    ForwardParts<__half>(pass, ticket - job.tiles, gridDim.x - job.tiles);
  }
}

inline void DrawThenFusedForward(const MaskParams& mask, const MaskState& state,
                                 const FusedForwardParams& pass, void* stream) {
  const Gpu& gpu = CurrentGpu();
  const bool is_small = state.cells <= gpu.multiprocessors * kMostCellsPerMultiprocessor;
  const bool draws_in_one =
      state.HasOneScale() && !mask.tensor.IsDrawnTransposed() && !IsDilated(mask);
  if (!is_small || !draws_in_one || pass.dtype == DType::kFloat64 || !IsAligned(pass) ||
      strategy == Strategy::kTwoLaunches) {
    Draw(mask, state, stream);
    return LaunchFusedForward(pass, stream);
  }
  const Launcher launcher = Overlapping(stream);
  Workspace& workspace = Workspace::Of(gpu.device, launcher.stream);
  const Geometry geometry = MakeGeometry(mask.tensor, mask.sample_offset);
  const RasterizeJob job = MakeJob(mask, geometry, state, state.mask, gpu, workspace);
  const uint32_t parts = CeilDiv<uint32_t>(state.cells * SizeOf(pass.dtype), kPartBytes);
  // In host code kResidentTiles has the same value for every card, but a Turing card holds fewer
  // thread blocks at once. So the card's own limit applies too.
  const uint32_t resident = Min<uint32_t>(kResidentTiles, gpu.threads / kRasterizeThreads);
  const uint32_t passing = Min(parts, gpu.multiprocessors * resident);
  void (*const kernels[])(RasterizeJob, FusedForwardParams, Handover*) = {
      DrawAndPass<Blocks::kFlat>, DrawAndPass<Blocks::kNested>, DrawAndPass<Blocks::kCut>};
  launcher.Launch(kernels[int(job.KindOfBlocks())], job.tiles + passing, kRasterizeThreads,
                  job.SharedBytes(), job, pass, workspace.MaskHandover());
}

}  // namespace dropblock::cuda
