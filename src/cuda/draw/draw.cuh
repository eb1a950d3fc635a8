// Filling a MaskState on a GPU: which kernels are launched, and how.
#pragma once

#include "cuda/draw/dilate.cuh"
#include "cuda/draw/rasterize.cuh"
#include "cuda/draw/scales.cuh"
#include "cuda/draw/transpose.cuh"
#include "cuda/gpu.cuh"

namespace dropblock::cuda {

// Returns the size, in mask words, of the largest tile with which a multiprocessor still holds
// kTilesPerMultiprocessor thread blocks. A tile is the range of cells that one thread block draws
// in its shared memory.
inline uint32_t MostTileWords(const Gpu& gpu) {
  constexpr int kLittleBytes = 64 << 10;  // the shared memory of a T4's or P100's multiprocessor
  // A tile of this many words, plus kBytesBesideTile, fits in the 48 KB of shared memory that every
  // card allows one thread block.
  constexpr int kLimit = 8192;
  const int shared = strategy == Strategy::kLittleMemory ? kLittleBytes : gpu.shared_bytes;
  const int spare = shared / int(kTilesPerMultiprocessor) - gpu.reserved_bytes - kBytesBesideTile;
  return Min(Max(spare, 0) / 4 / 32 * 32, kLimit);
}

inline uint32_t TileWords(const Geometry& geometry, const Gpu& gpu) {
  if (strategy == Strategy::kSmallTiles) return 4;
  const uint32_t words =
      CeilDiv(MaskState::MaskWords(geometry.cells), gpu.multiprocessors * kTilesPerMultiprocessor);
  // A tile has at least one mask word per thread.
  return Max(Min(CeilDiv(words, 32u) * 32, MostTileWords(gpu)), kRasterizeThreads);
}

inline RasterizeJob MakeJob(const MaskParams& params, const Geometry& geometry,
                            const MaskState& state, uint32_t* mask, const Gpu& gpu,
                            Workspace& workspace) {
  RasterizeJob job{params,
                   geometry,
                   MakePlane(params.tensor, params.calibrate),
                   BlockPattern(geometry),
                   TilePainter(geometry),
                   state,
                   mask};
  if (params.rate_array.data) {
    job.slot = workspace.SlotFor(job.plane);
  } else {
    job.distribution = params.Distribution();
  }
  job.total = workspace.KeptTotal();
  job.tile_words = TileWords(geometry, gpu);
  job.tiles = CeilDiv(MaskState::MaskWords(state.cells), job.tile_words);
  job.list_capacity = strategy == Strategy::kSmallTiles ? 5 : kListCapacity;
  return job;
}

inline void LaunchRasterize(const MaskParams& params, const Geometry& geometry,
                            const MaskState& state, uint32_t* mask, const Launcher& launcher) {
  const Gpu& gpu = CurrentGpu();
  const RasterizeJob job =
      MakeJob(params, geometry, state, mask, gpu, Workspace::Of(gpu.device, launcher.stream));
  void (*const kernels[])(RasterizeJob) = {Rasterize<Blocks::kFlat>, Rasterize<Blocks::kNested>,
                                           Rasterize<Blocks::kCut>};
  launcher.Launch(kernels[int(job.KindOfBlocks())], job.tiles, kRasterizeThreads, job.SharedBytes(),
                  job);
}

inline void DrawBits(const MaskParams& params, const MaskState& state, void* stream) {
  const bool transposed = params.tensor.IsDrawnTransposed();
  const Transposition transposition(params.tensor);
  if (transposed && !transposition.FillsWords()) {
    Clear(state.mask, MaskState::MaskBytes(state.cells), stream);
  }
  Geometry geometry = MakeGeometry(params.tensor, params.sample_offset);
  const auto shifts = IsDilated(params) ? TakeShifts(&geometry) : std::vector<uint32_t>();

  // Each shift of a dilation moves the mask to the other of two buffers. So the mask is drawn into
  // whichever buffer makes it end in the right one.
  const uint32_t words = MaskState::MaskWords(state.cells);
  uint32_t* mask = transposed ? params.scratch : state.mask;
  uint32_t* spare = transposed ? params.scratch + words : params.scratch;
  if (shifts.size() % 2) std::swap(mask, spare);
  LaunchRasterize(params, geometry, state, mask, Overlapping(stream));
  for (uint32_t shift : shifts) {
    InOrder(stream).Launch(Dilate, CeilDiv(words, kDilateThreads), kDilateThreads, 0, state, mask,
                           shift, spare);
    std::swap(mask, spare);
  }

  if (transposed) {
    Overlapping(stream).Launch(transposition.FillsWords() ? Transpose<true> : Transpose<false>,
                               CeilDiv(transposition.tasks, kTransposeThreads), kTransposeThreads,
                               0, transposition, mask, state);
  }
}

inline void LaunchScaleEachSample(const MaskState& state, void* stream) {
  // Each thread counts about eight mask words.
  const uint32_t threads = Min(CeilDiv(state.group_cells.value, 32u * 32 * 8) * 32, 1024u);
  Overlapping(stream).Launch(ScaleEachSample, state.Groups(), threads, 0, state);
}

inline void Draw(const MaskParams& params, const MaskState& state, void* stream) {
  DrawBits(params, state, stream);
  // Rasterize has written only one scale for the whole tensor, from a count taken before any
  // dilation. So the mask is counted again if each sample needs its own scale, or if the scale
  // depends on a count that dilation has changed.
  const bool counts =
      params.normalize == Normalize::kBatch || params.normalize == Normalize::kSample;
  if (!state.HasOneScale() || (counts && IsDilated(params))) LaunchScaleEachSample(state, stream);
}

inline void Load(const UserMask& mask, const MaskState& state, void* stream) {
  const Gpu& gpu = CurrentGpu();
  const Launcher launcher = InOrder(stream);
  const uint32_t thread_blocks = Min(CeilDiv(MaskState::MaskWords(state.cells) / 4, kLoadThreads),
                                     gpu.multiprocessors * kTilesPerMultiprocessor);
  launcher.Launch(LoadMask, thread_blocks, kLoadThreads, 0, mask, state,
                  Workspace::Of(gpu.device, launcher.stream).KeptTotal());
  if (!state.HasOneScale()) LaunchScaleEachSample(state, stream);
}

}  // namespace dropblock::cuda
