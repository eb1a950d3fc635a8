#include "cpu/draw/draw.h"

#include <atomic>
#include <memory>

#include "cpu/kernels.h"
#include "cpu/order.h"
#include "cpu/threads.h"

namespace dropblock::cpu {
namespace {

// The mask is drawn in tiles, which are ranges of cells in memory order. Rasterizer needs two
// copies of a tile's bits. At this size they take 32 KB, and fit in the L1 cache.
constexpr uint32_t kTileCells = 1 << 17;

uint64_t TakeKeyFromSequence(const MaskParams& params) {
  SequenceCounter counter{};
  for (int i = 0; i < SequenceCounter::kBytes; ++i)
    counter.bits += SequenceCounter::Part(i, Read(params.counter, i));
  WithType(params.counter.dtype, [&](auto type) {
    using T = decltype(type);
    for (int i = 0; i < SequenceCounter::kCallBytes; ++i) {
      static_cast<T*>(params.counter.data)[i] = T(counter.Next(i));
    }
  });
  return counter.Key(params.seed, params.device, params.rank);
}

// Draws the mask, and returns how many cells it keeps. The caller must clear the mask's padding.
uint32_t Rasterize(const Geometry& geometry, const StartDistribution& distribution, uint64_t key,
                   uint32_t* mask) {
  const uint32_t cells = geometry.cells;
  if (distribution.method == SamplingMethod::kNothing ||
      distribution.method == SamplingMethod::kEverything) {
    const bool keep = distribution.method == SamplingMethod::kNothing;
    memset(mask, keep ? 0xFF : 0, CeilDiv(cells, 8u));
    return keep ? cells : 0;
  }
  // A tile must also sample the blocks that start up to `reach` cells before it, which repeats work
  // of the previous tile. Tiles are made large enough that this adds at most a quarter, unless that
  // would leave a thread without a tile.
  const uint32_t threads = ThreadsFor(cells);
  const uint64_t wanted = Max<uint64_t>(kTileCells, uint64_t{4} * geometry.reach);
  const uint32_t tile_cells =
      CeilDiv<uint64_t>(Min<uint64_t>(wanted, CeilDiv(cells, threads)), 512) * 512;
  const uint32_t tiles = CeilDiv(cells, tile_cells), parts = Min(threads, tiles);

  // The scratch space is allocated here, because an exception must not leave a parallel region.
  const size_t scratch_words = Tile::ScratchWords(tile_cells, geometry.reach);
  const std::unique_ptr<uint64_t[]> scratch(new uint64_t[parts * scratch_words]);
  const Kernels& kernels = ChosenKernels();
  std::atomic<uint32_t> next{0}, kept{0};
  InParallel(parts, [&](uint32_t part) {
    for (uint32_t tile; (tile = next++) < tiles;) {
      const uint32_t begin = tile * tile_cells, end = begin + Min(tile_cells, cells - begin);
      kernels.rasterize({&geometry, &distribution, key, begin, end, &scratch[part * scratch_words],
                         reinterpret_cast<uint64_t*>(mask)});
      kept += kernels.count_kept(mask, begin, end);
    }
  });
  return kept;
}

void ClearPadding(const MaskState& state) {
  for (uint32_t word = state.cells / 32; word < MaskState::MaskWords(state.cells); ++word) {
    state.mask[word] &= LowBits(state.cells - Min(state.cells, 32 * word));
  }
}

void ScaleEachSample(const MaskState& state) {
  const uint32_t size = state.group_cells.value;
  const Kernels& kernels = ChosenKernels();
  SplitCells(state.cells, [&](uint32_t begin, uint32_t end) {
    for (uint32_t sample = CeilDiv(begin, size); sample < CeilDiv(end, size); ++sample) {
      const uint32_t kept = kernels.count_kept(state.mask, sample * size, (sample + 1) * size);
      state.Scales()[sample] = ScaleOf(Normalize::kSample, 0, size, kept);
    }
  });
}

void WriteScales(double first_scale, const MaskState& state) {
  state.Scales()[0] = first_scale;
  if (!state.HasOneScale() && !state.IsIdentity()) ScaleEachSample(state);
}

}  // namespace

void Draw(const MaskParams& params, const MaskState& state, void*) {
  const Tensor& tensor = params.tensor;
  const StartDistribution distribution = params.Distribution();
  const uint64_t key = params.counter.data ? TakeKeyFromSequence(params) : params.seed;
  const bool transposed = tensor.IsDrawnTransposed();
  const uint32_t kept = Rasterize(MakeGeometry(tensor, params.sample_offset), distribution, key,
                                  transposed ? params.scratch : state.mask);
  if (transposed) {
    TransposeBits(params.scratch, state.mask, state.cells, tensor.channel.extent,
                  tensor.PlaneCells());
  }
  ClearPadding(state);
  WriteScales(ScaleOf(params.normalize, params.rate, state.cells, kept), state);
}

void Load(const UserMask& mask, const MaskState& state, void*) {
  memcpy(state.mask, mask.bits, MaskState::MaskBytes(state.cells));
  const uint32_t kept = ChosenKernels().count_kept(state.mask, 0, state.cells);
  WriteScales(FirstScaleOf(mask, state.cells, kept), state);
}

}  // namespace dropblock::cpu
