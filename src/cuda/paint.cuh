// Builds the mask, a tile per thread block in shared memory, and the scales.
#pragma once

#include "core/starts.h"
#include "core/tile.h"
#include "cuda/launch.cuh"

namespace dropblock::cuda {

#ifndef PAINT_THREADS
#define PAINT_THREADS 256
#endif
constexpr uint32_t kPaintThreads = PAINT_THREADS;
// Spare words on each side of a tile spare short runs any clipping. Four keep it aligned.
constexpr uint32_t kMarginWords = 4;

// A tile of dropped cells in shared memory. Cells are counted from its start, and may miss it.
struct Canvas {
  uint32_t* words;
  int cells;

  // ORs in 32 cells.
  __device__ __forceinline__ void Stamp(int cell, uint32_t pattern) const {
    if (uint32_t(cell) + 32 >= uint32_t(cells) + 32) return;
    atomicOr(words + (cell >> 5), __funnelshift_l(0, pattern, cell));
    const uint32_t spill = __funnelshift_l(pattern, 0, cell);
    if (spill) atomicOr(words + (cell >> 5) + 1, spill);
  }

  __device__ __forceinline__ void Fill(int cell, int length) const {
    const int begin = max(cell, 0), end = min(cell + length, cells);
    if (begin >= end) return;
    uint32_t bits = ~0u << (begin & 31);
    int word = begin >> 5;
#pragma unroll 1
    for (; word < (end - 1) >> 5; ++word, bits = ~0u) atomicOr(words + word, bits);
    atomicOr(words + word, bits & ~0u >> (-end & 31));
  }
};

// Paints every `slices`-th repeat of the block's outermost loop, from `slice` on.
template <bool kShortRun>
__device__ __forceinline__ void PaintBlock(const Geometry& geometry, const Canvas& canvas, int cell,
                                           uint32_t slice, uint32_t slices) {
  if (cell >= canvas.cells || cell + int(geometry.reach) < 0) return;
  const uint32_t pattern = LowBits(geometry.run);
  const auto paint_run = [&](int at) {
    kShortRun ? canvas.Stamp(at, pattern) : canvas.Fill(at, geometry.run);
  };
  const Steps outer = geometry.repeats[0], middle = geometry.repeats[1];
  const Steps inner = geometry.repeats[2];
  if (inner.count == 1) {
#pragma unroll 1
    for (uint32_t i = slice; i < outer.count; i += slices) paint_run(cell + i * outer.stride);
    return;
  }
#pragma unroll 1
  for (uint32_t i = slice; i < outer.count; i += slices) {
#pragma unroll 1
    for (uint32_t j = 0; j < middle.count; ++j) {
      const int row = cell + i * outer.stride + j * middle.stride;
      if (row >= canvas.cells || row + int((inner.count - 1) * inner.stride + geometry.run) <= 0) {
        continue;
      }
#pragma unroll 1
      for (uint32_t k = 0; k < inner.count; ++k) paint_run(row + k * inner.stride);
    }
  }
}

// A thread takes a chunk. Where chunks are few, several threads draw the same one and share out
// the rows of its blocks.
template <bool kShortRun>
__device__ __forceinline__ void PaintTile(const Geometry& geometry, const Law& law, uint64_t key,
                                          uint32_t begin, const Canvas& canvas) {
  const TileSpans spans = SpansOfTile(geometry, law.chunk_bits, begin, begin + canvas.cells);
  const uint32_t head_size = spans.head.Size(), size = head_size + spans.rest.Size();
  if (size == 0) return;
  const uint32_t slices = Max(Min(kPaintThreads / size, geometry.repeats[0].count), 1u);
  const uint32_t slice = threadIdx.x % slices;
#pragma unroll 1
  for (uint32_t item = threadIdx.x / slices; item < size; item += kPaintThreads) {
    const Span span = item < head_size ? spans.head : spans.rest;
    const uint32_t index = item < head_size ? item : item - head_size;
    const uint32_t row = index / span.line_chunks, unit_index = row / span.lines;
    const uint32_t unit = span.first_unit + unit_index;
    const ChunkSource source{
        key, geometry.StreamOf(unit),
        span.FirstChunk(geometry, law.chunk_bits, row - unit_index * span.lines) +
            (index - row * span.line_chunks)};
    const int offset = unit * geometry.unit_cells.value - begin;
    if (law.regime == Regime::kDense && geometry.PositionsAreCells()) {
      const uint32_t first = 32 * source.chunk;
      canvas.Stamp(offset + first,
                   DenseStarts(source, law.threshold) & LowBits(geometry.unit_positions - first));
      continue;
    }
    ForEachStart(law, source, [&](uint32_t position) {
      if (position >= geometry.unit_positions) return;
      PaintBlock<kShortRun>(geometry, canvas, offset + geometry.CellOf(position), slice, slices);
    });
  }
}

// The front of the tensor, which is fetched into the L2 cache while the mask is painted: memory
// would otherwise be idle.
struct Prefetch {
  const char* data;
  uint32_t bytes;
  int mode;

  __device__ __forceinline__ void Issue() const {
    const uint32_t thread = blockIdx.x * kPaintThreads + threadIdx.x;
    const uint32_t threads = gridDim.x * kPaintThreads;
#if __CUDA_ARCH__ >= 900
    if (mode >= 1024) {
      if (threadIdx.x == kPaintThreads - 1)
      for (uint32_t at = blockIdx.x * mode; at + mode <= bytes; at += gridDim.x * mode) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data + at), "r"(mode));
      }
      return;
    }
#endif
    for (uint32_t at = thread * mode; at < bytes; at += threads * mode) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
    }
  }
};

// `tile_words` is a multiple of 4. The last block to finish writes the scale, if there is one only.
template <bool kShortRun>
__global__ void __launch_bounds__(kPaintThreads)
    Paint(Geometry geometry, State state, Normalize normalize, uint32_t tile_words,
          Prefetch prefetch, int when) {
  extern __shared__ uint4 tile[];
  __shared__ Header header;
  __shared__ uint32_t block_sum;
  LetNextStart();
  if (when == 0) prefetch.Issue();
  const uint32_t first_word = blockIdx.x * tile_words, begin = 32 * first_word;
  const uint32_t vectors = Min(tile_words, State::MaskWords(state.cells) - first_word) / 4;
  const Canvas canvas{reinterpret_cast<uint32_t*>(tile) + kMarginWords,
                      int(Min(32 * tile_words, state.cells - begin))};
  for (uint32_t i = threadIdx.x; i < vectors + kMarginWords / 2; i += kPaintThreads) tile[i] = {};
  if (threadIdx.x == 0) block_sum = 0;

  AwaitPrevious();
  if (threadIdx.x < sizeof(Header) / 4) {
    reinterpret_cast<uint32_t*>(&header)[threadIdx.x] =
        reinterpret_cast<const uint32_t*>(state.header)[threadIdx.x];
  }
  __syncthreads();
  if (when == 1) prefetch.Issue();
  if (header.identity) return;
  const Regime regime = header.law.regime;
  if (regime == Regime::kSparse || regime == Regime::kDense) {
    PaintTile<kShortRun>(geometry, header.law, header.key, begin, canvas);
  }
  __syncthreads();

  const uint32_t live = regime == Regime::kEverything ? 0 : ~0u;
  uint32_t kept = 0;
  for (uint32_t i = threadIdx.x; i < vectors; i += kPaintThreads) {
    const uint4 dropped = tile[kMarginWords / 4 + i];
    uint4 bits{~dropped.x & live, ~dropped.y & live, ~dropped.z & live, ~dropped.w & live};
    const int left = canvas.cells - 128 * i;
    if (left < 128) {
      bits = {bits.x & LowBits(left), bits.y & LowBits(max(left - 32, 0)),
              bits.z & LowBits(max(left - 64, 0)), bits.w & LowBits(max(left - 96, 0))};
    }
    reinterpret_cast<uint4*>(state.Mask() + first_word)[i] = bits;
    kept += __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
  }
  if (!state.HasOneScale()) return;
  kept = SumOverBlock(kept, &block_sum);
  if (threadIdx.x == 0) {
    // One atomic counts the blocks in its high half and the kept cells in its low half.
    const unsigned long long before = atomicAdd(&state.header->tally, 1ull << 32 | kept);
    if (before >> 32 == gridDim.x - 1) {
      state.Scales()[0] = ScaleOf(normalize, header.rate, state.cells, uint32_t(before) + kept);
    }
  }
}

// A block per sample.
__global__ void ScaleEachSample(State state) {
  __shared__ uint32_t block_sum;
  LetNextStart();
  if (threadIdx.x == 0) block_sum = 0;
  AwaitPrevious();
  __syncthreads();
  if (state.header->identity) return;
  const uint32_t size = state.group_cells.value, begin = blockIdx.x * size, end = begin + size;
  uint32_t kept = 0;
#pragma unroll 4
  for (uint32_t word = begin / 32 + threadIdx.x; word <= (end - 1) / 32; word += blockDim.x) {
    kept += __popc(state.Mask()[word] & BitsInRange(word, begin, end));
  }
  kept = SumOverBlock(kept, &block_sum);
  if (threadIdx.x == 0) state.Scales()[blockIdx.x] = ScaleOf(Normalize::kSample, 0, size, kept);
}

}  // namespace dropblock::cuda
