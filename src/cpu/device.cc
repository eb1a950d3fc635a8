#include "cpu/device.h"

#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <random>

#include "cpu/kernels.h"

namespace dropblock::cpu {
namespace {

// Two copies of a tile's bits, 32 KB, fit the L1 cache.
constexpr uint32_t kTileCells = 1 << 17;
// Waking a thread costs about as much as streaming this many cells.
constexpr uint32_t kCellsPerThread = 1 << 16;
// An output this large will have left most caches before it is read, so it skips them, and with
// them the read that precedes an ordinary write.
constexpr size_t kBypassCacheBytes = 16 << 20;

const Kernels* BestKernels() { return Avx2Kernels() ? Avx2Kernels() : PortableKernels(); }
std::atomic<const Kernels*> chosen_kernels{BestKernels()};

bool one_thread = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, UseOneThread);

uint32_t ThreadsFor(uint32_t cells) {
  return one_thread ? 1 : Min<uint32_t>(omp_get_max_threads(), Max(cells / kCellsPerThread, 1u));
}

// Calls `work(part)` for each part below `parts`, on as many threads. It wakes the whole team even
// so: libgomp ends the threads that a smaller team leaves out, and MXNet's next operator would have
// to make them again.
template <typename Work>
void InParallel(uint32_t parts, Work work) {
  if (parts == 1) return work(0);
#pragma omp parallel for
  for (uint32_t part = 0; part < parts; ++part) work(part);
}

// Calls `work(begin, end)` on each thread's share of the cells.
template <typename Work>
void ShareCells(uint32_t cells, Work work) {
  const uint32_t threads = ThreadsFor(cells);
  // 512 cells are a cache line of the mask, so no two threads touch one line of any array.
  const uint32_t share = CeilDiv(cells, 512 * threads) * 512;
  InParallel(CeilDiv(cells, share),
             [&](uint32_t part) { work(part * share, Min(cells, (part + 1) * share)); });
}

double Read(Numbers numbers, int index = 0) {
  double value = 0;
  WithType(numbers.dtype,
           [&](auto type) { value = static_cast<decltype(type)*>(numbers.data)[index]; });
  return value;
}

uint64_t TakeKeyFromSequence(const Draw& draw) {
  Counter counter{};
  for (int i = 0; i < Counter::kBytes; ++i) counter.bits += Counter::Part(i, Read(draw.counter, i));
  WithType(draw.counter.dtype, [&](auto type) {
    using T = decltype(type);
    for (int i = 0; i < Counter::kCallBytes; ++i) {
      static_cast<T*>(draw.counter.data)[i] = T(counter.Next(i));
    }
  });
  return counter.Key(draw.seed, draw.device, draw.rank);
}

uint64_t TakeKey(const Draw& draw) {
  if (draw.counter.data) return TakeKeyFromSequence(draw);
  uint64_t key = draw.seed;
  for (int i = 0; i < draw.generator_count; ++i) {
    auto& generator = *static_cast<std::mt19937*>(draw.generators[i]);
    key += generator();
    key += uint64_t{generator()} << 32;
  }
  return key;
}

// Fills the mask but for its padding, and returns how many cells it keeps.
uint32_t PaintMask(const Geometry& geometry, const Law& law, uint64_t key, uint32_t* mask) {
  const uint32_t cells = geometry.cells;
  if (law.regime == Regime::kNothing || law.regime == Regime::kEverything) {
    const bool keep = law.regime == Regime::kNothing;
    memset(mask, keep ? 0xFF : 0, CeilDiv(cells, 8u));
    return keep ? cells : 0;
  }
  // A tile redraws the cells before it that reach in, so it grows to keep that under a quarter.
  const uint32_t threads = ThreadsFor(cells);
  const uint64_t wanted = Max<uint64_t>(kTileCells, uint64_t{4} * geometry.reach);
  const uint32_t tile_cells =
      CeilDiv<uint64_t>(Min<uint64_t>(wanted, CeilDiv(cells, threads)), 512) * 512;
  const uint32_t tiles = CeilDiv(cells, tile_cells), parts = Min(threads, tiles);

  // Allocated here because an exception must not leave a parallel region.
  const size_t scratch_words = Tile::ScratchWords(tile_cells, geometry.reach);
  const std::unique_ptr<uint64_t[]> scratch(new uint64_t[parts * scratch_words]);
  const Kernels& kernels = *chosen_kernels;
  std::atomic<uint32_t> next{0}, kept{0};
  InParallel(parts, [&](uint32_t part) {
    for (uint32_t tile; (tile = next++) < tiles;) {
      const uint32_t begin = tile * tile_cells, end = begin + Min(tile_cells, cells - begin);
      kernels.paint({&geometry, &law, key, begin, end, &scratch[part * scratch_words],
                     reinterpret_cast<uint64_t*>(mask)});
      kept += kernels.count_kept(mask, begin, end);
    }
  });
  return kept;
}

void Transpose(const Tensor& tensor, const uint32_t* from, uint32_t* to) {
  const uint32_t places = tensor.batch.extent * tensor.PlaneCells();
  const uint32_t share = CeilDiv(places, 32 * ThreadsFor(tensor.Cells())) * 32;
  const Kernels& kernels = *chosen_kernels;
  InParallel(CeilDiv(places, share), [&](uint32_t part) {
    kernels.transpose({reinterpret_cast<const uint8_t*>(from), to, tensor.channel.extent,
                       tensor.PlaneCells(), part * share, Min(places, (part + 1) * share)});
  });
}

void ClearPadding(const State& state) {
  for (uint32_t word = state.cells / 32; word < State::MaskWords(state.cells); ++word) {
    state.mask[word] &= LowBits(state.cells - Min(state.cells, 32 * word));
  }
}

void ScaleEachSample(const State& state) {
  const uint32_t size = state.group_cells.value;
  const Kernels& kernels = *chosen_kernels;
  ShareCells(state.cells, [&](uint32_t begin, uint32_t end) {
    for (uint32_t sample = CeilDiv(begin, size); sample < CeilDiv(end, size); ++sample) {
      const uint32_t kept = kernels.count_kept(state.mask, sample * size, (sample + 1) * size);
      state.Scales()[sample] = ScaleOf(Normalize::kSample, 0, size, kept);
    }
  });
}

// MXNet takes each new CPU array from malloc, and a large one comes untouched from the kernel.
// Faulting it in 4 KB at a time costs several copies, so ask for huge pages, as NumPy does.
void AdviseHugePages(const Pass& pass, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(pass.out);
  const uintptr_t begin = CeilDiv(address, kHugePage) * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (pass.in != pass.out && begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
}

void Replay(const State& state, const Pass& pass, void*) {
  const bool identity = state.IsIdentity();
  const size_t size = SizeOf(pass.dtype);
  AdviseHugePages(pass, state.cells * size);
  if (identity && !pass.accumulate) {
    if (pass.in == pass.out) return;
    return ShareCells(state.cells, [&](uint32_t begin, uint32_t end) {
      memcpy(static_cast<char*>(pass.out) + begin * size,
             static_cast<const char*>(pass.in) + begin * size, (end - begin) * size);
    });
  }
  const Kernels& kernels = *chosen_kernels;
  const auto* mask = identity ? nullptr : reinterpret_cast<const uint8_t*>(state.mask);
  const bool bypass_cache = pass.in != pass.out && state.cells * size >= kBypassCacheBytes;
  ShareCells(state.cells, [&](uint32_t begin, uint32_t end) {
    for (uint32_t group = state.group_cells.Divide(begin); begin < end; ++group) {
      const uint32_t stop = Min(end, (group + 1) * state.group_cells.value);
      kernels.apply({pass, mask, identity ? 1 : state.Scales()[group], begin, stop, bypass_cache});
      begin = stop;
    }
  });
}

void Keep(const State& state, const Pass& pass, void*) {
  state.Scales()[0] = kIdentity;
  Replay(state, pass, nullptr);
}

// Returns how many cells the mask keeps.
uint32_t DrawMask(const Draw& draw, double rate, const State& state) {
  const Law law = SolveLaw(MakePlane(draw.tensor, draw.calibrate), float(rate));
  const bool transposed = draw.tensor.IsPaintedTransposed();
  const uint32_t kept = PaintMask(MakeGeometry(draw.tensor, draw.sample_offset), law, TakeKey(draw),
                                  transposed ? draw.scratch : state.mask);
  if (transposed) Transpose(draw.tensor, draw.scratch, state.mask);
  ClearPadding(state);
  return kept;
}

void ScaleAndApply(double first_scale, const State& state, const Pass& pass) {
  state.Scales()[0] = first_scale;
  if (!state.HasOneScale() && !state.IsIdentity()) ScaleEachSample(state);
  Replay(state, pass, nullptr);
}

void Drop(const Draw& draw, const State& state, const Pass& pass, void*) {
  const double rate = RateOf(draw);
  if (rate == 0) return Keep(state, pass, nullptr);
  const uint32_t kept = DrawMask(draw, rate, state);
  ScaleAndApply(ScaleOf(draw.normalize, rate, state.cells, kept), state, pass);
}

void Generate(const Draw& draw, const State& state, uint8_t* packed, void*) {
  DrawMask(draw, draw.rate, state);
  memcpy(packed, state.mask, State::MaskBytes(state.cells));
}

void Adopt(const Given& given, const State& state, const Pass& pass, void*) {
  memcpy(state.mask, given.mask, State::MaskBytes(state.cells));
  const uint32_t kept = chosen_kernels.load()->count_kept(state.mask, 0, state.cells);
  ScaleAndApply(FirstScaleOf(given, state.cells, kept), state, pass);
}

void Unpack(const State& state, DType dtype, void* out, void*) {
  WithType(dtype, [&](auto type) {
    using T = decltype(type);
    const T values[2] = {T(state.IsIdentity() ? 1.0f : 0.0f), T(1.0f)};
    const uint32_t* mask = state.mask;
    ShareCells(state.cells, [&](uint32_t begin, uint32_t end) {
      for (size_t cell = begin; cell < end; ++cell) {
        static_cast<T*>(out)[cell] = values[mask[cell / 32] >> cell % 32 & 1];
      }
    });
  });
}

void Fetch(void* host, const void* from, size_t bytes, void*) { memcpy(host, from, bytes); }

void Clear(void* array, size_t bytes, void*) { memset(array, 0, bytes); }

}  // namespace

const Device kDevice{Drop, Generate, Adopt, Keep, Replay, Unpack, Fetch, Clear};

double RateOf(const Draw& draw) {
  if (!draw.rate_array.data) return draw.rate;
  const double rate = Read(draw.rate_array);
  return draw.share_array.data ? ShareOfRate(rate, Read(draw.share_array)) : ClampRate(rate);
}

void UseOneThread() { one_thread = true; }

const char* Strategy() { return chosen_kernels.load()->name; }

bool ForceStrategy(std::string_view name) {
  const Kernels* kernels = name == "auto"       ? BestKernels()
                           : name == "avx2"     ? Avx2Kernels()
                           : name == "portable" ? PortableKernels()
                                                : nullptr;
  if (kernels) chosen_kernels = kernels;
  return kernels;
}

}  // namespace dropblock::cpu
