// The kernel that draws a mask into the state, a tile per thread block.
#pragma once

#include "cuda/darts.cuh"
#include "cuda/settings.cuh"
#include "cuda/workspace.cuh"

namespace dropblock::cuda {

// Blocks that share a multiprocessor, and hide each other's barriers. With fewer than 4, small
// blocks paint slower; with more than 5, they no longer fit at once.
constexpr uint32_t kTilesPerMultiprocessor = 4;
#if __CUDA_ARCH__ == 750
constexpr uint32_t kResidentTiles = 4;  // Turing holds only 1024 threads
#else
constexpr uint32_t kResidentTiles = 5;
#endif

struct PaintJob {
  Draw draw;
  Geometry geometry;
  Plane plane;
  Brush brush;
  State state;
  uint32_t* mask;        // the state's, or scratch
  Law law;               // of `draw.rate`
  Workspace::Slot slot;  // for `draw.rate_array`
  unsigned long long* tally;
  uint32_t tile_words;  // a multiple of 4
  uint32_t list_capacity;
};

// Writes the complement of a tile of dropped cells, and returns this thread's count of kept ones.
__device__ __forceinline__ uint32_t WriteTile(const uint4* tile, uint32_t cells, uint4* mask) {
  uint32_t kept = 0;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; 128 * i < cells; i += kPaintThreads) {
    const uint4 dropped = tile[i], bits{~dropped.x, ~dropped.y, ~dropped.z, ~dropped.w};
    mask[i] = bits;
    kept += __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
  }
  return kept;
}

// The last block to get here writes the scale, and updates what all have read by now: the random
// state and the remembered laws.
__device__ __forceinline__ void Finish(const PaintJob& job, const Board& board, double rate,
                                       uint32_t kept) {
  if (!IsLastToCount(job.tally, kept)) return;
  if (board.is_new_law) StoreLaw(job.slot, float(rate), board.law);
  AdvanceKey(job.draw, board.counter);
  job.state.Scales()[0] = ScaleOf(job.draw.normalize, rate, job.state.cells, kept);
}

// The bound leaves registers for the next kernel's first blocks.
template <bool kNested>
__global__ void __launch_bounds__(kPaintThreads, kResidentTiles) Paint(const PaintJob job) {
  extern __shared__ uint4 tile_with_margins[];
  __shared__ Board board;
  __shared__ uint32_t block_sum;
  // Started early, Transpose's few blocks would crowd onto the multiprocessors with most room.
  if (job.mask == job.state.mask) LetNextStart();
  const Geometry& geometry = job.geometry;
  const uint32_t begin = 32 * blockIdx.x * job.tile_words;
  const uint32_t cells = min(32 * job.tile_words, geometry.cells - begin);
  const uint32_t warp = threadIdx.x / 32;

  // The key, the rate and its law each wait on memory, so all three are asked for at once.
  const bool rate_is_here = job.draw.rate_array.data;
  if (rate_is_here && warp == 2 && 128 * (threadIdx.x % 32) < sizeof(Solved)) {
    FetchIntoL2(reinterpret_cast<char*>(job.slot.solved) + 128 * (threadIdx.x % 32));
  }
  if (warp == 0) {
    Counter counter;
    const uint64_t key = ReadKey(job.draw, &counter);
    if (threadIdx.x == 0) board.key = key, board.counter = counter, board.thrown = 0, block_sum = 0;
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < (job.tile_words + kWordsBefore + kWordsAfter) / 4;
       i += kPaintThreads) {
    tile_with_margins[i] = {};
  }
  const double rate = ReadRate(job.draw);
  if (rate_is_here && rate == 0) {
    if (blockIdx.x == 0 && threadIdx.x == 0) job.state.Scales()[0] = kIdentity;
    return;
  }
  const bool is_new_law =
      warp == 1 && rate_is_here && !FindLaw(job.slot, job.plane, float(rate), &board.law);
  if (threadIdx.x == 32) {
    board.is_new_law = is_new_law;
    if (!rate_is_here) board.law = job.law;
    const bool draws = board.law.regime == Regime::kSparse || board.law.regime == Regime::kDense;
    board.spans =
        draws ? SpansOfTile(geometry, board.law.chunk_bits, begin, begin + cells) : TileSpans{};
  }
  __syncthreads();

  const uint4* tile = tile_with_margins + kWordsBefore / 4;
  const Canvas canvas(tile, cells);
  const bool everything = board.law.regime == Regime::kEverything;
  if (everything || cells % 128) {
    // The mask's padding counts as dropped.
    for (uint32_t cell = (everything ? 0 : cells) + 32 * threadIdx.x;
         cell < CeilDiv(cells, 128u) * 128; cell += 32 * kPaintThreads) {
      canvas.Stamp(cell, ~0u);
    }
    __syncthreads();
  }
  TilePainter<kNested>{geometry, job.brush, board, canvas, begin, job.list_capacity}.Paint();

  const uint32_t kept = SumOverBlock(
      WriteTile(tile, cells, reinterpret_cast<uint4*>(job.mask + begin / 32)), &block_sum);
  if (threadIdx.x == 0) Finish(job, board, rate, kept);
}

}  // namespace dropblock::cuda
