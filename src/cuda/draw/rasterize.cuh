// The kernel that draws a mask. Each thread block draws one tile, a range of cells in memory order.
#pragma once

#include "cuda/draw/rate_and_key.cuh"
#include "cuda/draw/tile_rasterizer.cuh"
#include "cuda/draw/workspace.cuh"

namespace dropblock::cuda {

// Thread blocks that share a multiprocessor hide each other's waits at barriers. With fewer than 4
// on a multiprocessor, masks of small blocks are drawn more slowly. More than kResidentTiles do not
// fit at once.
constexpr uint32_t kTilesPerMultiprocessor = 4;
#if __CUDA_ARCH__ == 750
constexpr uint32_t kResidentTiles = 4;  // A Turing multiprocessor holds only 1024 threads.
#else
constexpr uint32_t kResidentTiles = 5;
#endif

// The shared memory of Rasterize that does not grow with the tile. The last 32 bytes allow for the
// count of kept cells and for padding.
constexpr int kBytesBesideTile = sizeof(TileShared) + 4 * (kWordsBefore + kWordsAfter) + 32;

struct RasterizeJob {
  MaskParams params;
  Geometry geometry;
  Plane plane;
  BlockPattern block;
  TilePainter painter;
  MaskState state;
  uint32_t* mask;                  // the output: the state's mask, or scratch space
  StartDistribution distribution;  // used if the host knows the rate
  Workspace::Slot slot;            // used if the rate is in `params.rate_array`
  unsigned long long* total;
  uint32_t tiles;
  uint32_t tile_words;  // a multiple of 4
  uint32_t list_capacity;

  size_t SharedBytes() const { return 4 * (tile_words + kWordsBefore + kWordsAfter); }
  Blocks KindOfBlocks() const {
    return geometry.overhangs ? Blocks::kCut : block.IsNested() ? Blocks::kNested : Blocks::kFlat;
  }
};

// Writes a tile's bits to the mask, inverted so that 1 means kept. Returns the number of kept cells
// among those that this thread wrote.
__device__ __forceinline__ uint32_t WriteTile(const uint4* tile, uint32_t cells, uint4* mask) {
  uint32_t kept = 0;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; 128 * i < cells; i += kRasterizeThreads) {
    const uint4 dropped = tile[i], bits{~dropped.x, ~dropped.y, ~dropped.z, ~dropped.w};
    mask[i] = bits;
    kept += __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
  }
  return kept;
}

// Adds a tile's kept cells to the total. The last thread block to get here writes the scale, and
// returns true. It also updates the generators and the cache of distributions, which is safe only
// once all thread blocks have read them.
__device__ __forceinline__ bool Finish(const RasterizeJob& job, const TileShared& shared,
                                       uint32_t kept) {
  if (!IsLastToCount(job.total, job.tiles, kept)) return false;
  const double rate = shared.rate;
  if (shared.is_new_distribution) StoreDistribution(job.slot, float(rate), shared.distribution);
  AdvanceKey(job.params, shared.counter);
  job.state.Scales()[0] = ScaleOf(job.params.normalize, rate, job.state.cells, kept);
  return true;
}

// Draws tile number `index`. All threads of a thread block must call this together. Returns true in
// the one thread of the kernel that wrote the scale. With kFences, all tiles are visible to the
// whole device by then. Without it, they are sure to be visible only once the kernel has ended.
template <Blocks kBlocks, bool kFences>
__device__ __forceinline__ bool RasterizeTile(const RasterizeJob& job, uint32_t index) {
  extern __shared__ uint4 tile_with_margins[];
  __shared__ TileShared shared;
  __shared__ uint32_t kept_here;
  const Geometry& geometry = job.geometry;
  const uint32_t begin = 32 * index * job.tile_words;
  const uint32_t cells = min(32 * job.tile_words, geometry.cells - begin);
  const uint32_t warp = threadIdx.x / 32;

  // The key, the rate and the rate's distribution must each be read from memory, which is slow. So
  // separate warps start these reads at the same time.
  const bool has_rate_array = job.params.rate_array.data;
  if (has_rate_array && warp == 2 && 128 * (threadIdx.x % 32) < sizeof(DistributionCache)) {
    FetchIntoL2(reinterpret_cast<char*>(job.slot.cache) + 128 * (threadIdx.x % 32));
  }
  if (warp == 0) {
    SequenceCounter counter;
    const uint64_t key = ReadKey(job.params, &counter);
    if (threadIdx.x == 0)
      shared.key = key, shared.counter = counter, shared.thrown = 0, kept_here = 0;
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < (job.tile_words + kWordsBefore + kWordsAfter) / 4;
       i += kRasterizeThreads) {
    tile_with_margins[i] = {};
  }
  const double rate = ReadRate(job.params);
  const bool is_idle = job.params.noise.IsIdle();
  if ((has_rate_array && rate == 0) || (is_idle && !job.params.noise.needs_mask)) {
    const bool writes = index == 0 && threadIdx.x == 0;
    if (writes) job.state.Scales()[0] = kIdentity;
    return writes;
  }
  if (threadIdx.x == 0) shared.rate = rate;
  const bool is_new_distribution =
      warp == 1 && has_rate_array &&
      !FindDistribution(job.slot, job.plane, float(rate), &shared.distribution);
  if (threadIdx.x == 32) {
    shared.is_new_distribution = is_new_distribution;
    if (!has_rate_array) shared.distribution = job.distribution;
    if (is_idle) shared.distribution.method = SamplingMethod::kNothing;
    const bool draws = shared.distribution.method != SamplingMethod::kNothing &&
                       shared.distribution.method != SamplingMethod::kEverything;
    shared.spans =
        draws ? SpansOfTile(geometry, shared.distribution, begin, begin + cells) : TileSpans{};
  }
  __syncthreads();

  const uint4* tile = tile_with_margins + kWordsBefore / 4;
  const BitTile bits(tile, cells);
  const bool everything = shared.distribution.method == SamplingMethod::kEverything;
  if (everything || cells % 128) {
    // The mask's padding counts as dropped.
    for (uint32_t cell = (everything ? 0 : cells) + 32 * threadIdx.x;
         cell < CeilDiv(cells, 128u) * 128; cell += 32 * kRasterizeThreads) {
      bits.Or32(cell, ~0u);
    }
    __syncthreads();
  }
  TileRasterizer<kBlocks>{geometry, job.block, job.painter, shared, bits, begin, job.list_capacity}
      .Rasterize();

  const uint32_t kept = SumOverThreadBlock(
      WriteTile(tile, cells, reinterpret_cast<uint4*>(job.mask + begin / 32)), &kept_here);
  if (threadIdx.x != 0) return false;
  if (kFences) __threadfence();
  return Finish(job, shared, kept);
}

// Draws mask = ~(the union of the blocks at the sampled starts), and writes the state's first scale
// from the number of kept cells.
//
// `__launch_bounds__` caps this kernel's registers, so that Apply can start beside it.
template <Blocks kBlocks>
__global__ void __launch_bounds__(kRasterizeThreads, kResidentTiles)
    Rasterize(const RasterizeJob job) {
  // Only this kernel's launch overlaps the previous kernel, and none of its work does. The next
  // kernel relies on this wait: it loads its data early, and the previous kernel may write that
  // data.
  AwaitPrevious();
  // The next kernel may start early, unless the mask goes to scratch space, as it does before
  // Transpose. If Transpose started early, its few thread blocks would all crowd onto the
  // multiprocessors that still have room.
  if (job.mask == job.state.mask) LetNextStart();
  RasterizeTile<kBlocks, false>(job, blockIdx.x);
}

}  // namespace dropblock::cuda
