#include "cuda/device.h"

#include <atomic>

#include "cuda/apply.cuh"
#include "cuda/count.cuh"
#include "cuda/grow.cuh"
#include "cuda/paint.cuh"
#include "cuda/transpose.cuh"

namespace dropblock::cuda {
namespace {

enum class Strategy { kAuto, kSerial, kSmallTiles };
std::atomic<Strategy> strategy{Strategy::kAuto};

struct Gpu {
  int device = -1;
  int multiprocessors;
  bool can_overlap;
};

// MXNet's worker threads each stay with one GPU, so this asks once per thread.
const Gpu& CurrentGpu() {
  thread_local Gpu known;
  Gpu gpu;
  Check(cudaGetDevice(&gpu.device));
  if (gpu.device != known.device) {
    Check(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, gpu.device));
    // The code in use decides, not the card: Hopper may be running PTX for an older one.
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, ScaleEachSample));
    gpu.can_overlap = code.ptxVersion >= 90;
    known = gpu;
  }
  return known;
}

uint32_t TileWords(const Geometry& geometry, const Gpu& gpu) {
  if (strategy == Strategy::kSmallTiles) return 4;
  // A word a thread at least; at most, with the board, the 48 KB of shared memory that all cards
  // have.
  constexpr uint32_t kFewest = kPaintThreads, kMost = 8192;
  const uint32_t words =
      CeilDiv(State::MaskWords(geometry.cells), gpu.multiprocessors * kTilesPerMultiprocessor);
  return CeilDiv(Min(Max(words, kFewest), kMost), 32u) * 32;
}

template <typename T, int kWidth>
void LaunchApplyAs(const Queue& queue, const State& state, const Pass& pass, bool keep) {
  const auto kernel =
      state.HasOneScale()
          ? (pass.accumulate ? Apply<T, kWidth, true, true> : Apply<T, kWidth, true, false>)
          : (pass.accumulate ? Apply<T, kWidth, false, true> : Apply<T, kWidth, false, false>);
  queue.Launch(kernel, CeilDiv(state.cells, kApplyThreads * kLoads<kWidth> * kWidth), kApplyThreads,
               0, state, pass, keep);
}

void LaunchApply(const Queue& queue, const State& state, const Pass& pass, bool keep) {
  const bool aligned =
      (reinterpret_cast<uintptr_t>(pass.in) | reinterpret_cast<uintptr_t>(pass.out)) % 16 == 0;
  WithType(pass.dtype, [&](auto type) {
    using T = decltype(type);
    aligned ? LaunchApplyAs<T, 16 / sizeof(T)>(queue, state, pass, keep)
            : LaunchApplyAs<T, 1>(queue, state, pass, keep);
  });
}

Queue InOrder(void* stream) { return {static_cast<cudaStream_t>(stream), false}; }

// For the kernels that follow a call's first.
Queue Overlapping(void* stream) {
  return {static_cast<cudaStream_t>(stream),
          CurrentGpu().can_overlap && strategy != Strategy::kSerial};
}

void Clear(void* array, size_t bytes, void* stream) {
  Check(cudaMemsetAsync(array, 0, bytes, InOrder(stream).stream));
}

void LaunchPaint(const Draw& draw, const Geometry& geometry, const State& state, uint32_t* mask,
                 const Queue& queue) {
  const Gpu& gpu = CurrentGpu();
  Workspace& workspace = Workspace::Of(gpu.device, queue.stream);
  PaintJob job{draw,  geometry, MakePlane(draw.tensor, draw.calibrate), Brush(geometry),
               state, mask};
  if (draw.rate_array.data) {
    job.slot = workspace.SlotFor(job.plane);
  } else {
    job.law = SolveLaw(job.plane, float(draw.rate));
  }
  job.tally = workspace.Tally();
  job.tile_words = TileWords(geometry, gpu);
  job.list_capacity = strategy == Strategy::kSmallTiles ? 5 : kListCapacity;
  queue.Launch(job.brush.IsNested() ? Paint<true> : Paint<false>,
               CeilDiv(State::MaskWords(state.cells), job.tile_words), kPaintThreads,
               4 * (job.tile_words + kWordsBefore + kWordsAfter), job);
}

void DrawMask(const Draw& draw, const State& state, void* stream) {
  const bool transposed = draw.tensor.IsPaintedTransposed();
  const Transposition transposition(draw.tensor);
  if (transposed && !transposition.FillsWords()) {
    Clear(state.mask, State::MaskBytes(state.cells), stream);
  }
  Geometry geometry = MakeGeometry(draw.tensor, draw.sample_offset);
  const auto shifts = IsGrown(draw) ? TakeShifts(&geometry) : std::vector<uint32_t>();

  // Each shift moves the mask to the other buffer, and the last one to where it is wanted.
  const uint32_t words = State::MaskWords(state.cells);
  uint32_t* mask = transposed ? draw.scratch : state.mask;
  uint32_t* spare = transposed ? draw.scratch + words : draw.scratch;
  if (shifts.size() % 2) std::swap(mask, spare);
  LaunchPaint(draw, geometry, state, mask, InOrder(stream));
  for (uint32_t shift : shifts) {
    InOrder(stream).Launch(Grow, CeilDiv(words, kGrowThreads), kGrowThreads, 0, state, mask, shift,
                           spare);
    std::swap(mask, spare);
  }

  if (transposed) {
    Overlapping(stream).Launch(transposition.FillsWords() ? Transpose<true> : Transpose<false>,
                               CeilDiv(transposition.tasks, kTransposeThreads), kTransposeThreads,
                               0, transposition, mask, state);
  }
}

void ScaleAndApply(const State& state, bool count, const Pass& pass, void* stream) {
  const Queue queue = Overlapping(stream);
  if (count || !state.HasOneScale()) {
    // About eight mask words a thread.
    const uint32_t threads = Min(CeilDiv(state.group_cells.value, 32u * 32 * 8) * 32, 1024u);
    queue.Launch(ScaleEachSample, state.Groups(), threads, 0, state);
  }
  LaunchApply(queue, state, pass, false);
}

void Drop(const Draw& draw, const State& state, const Pass& pass, void* stream) {
  DrawMask(draw, state, stream);
  // Painting counted the cells before they grew.
  const bool counts = draw.normalize == Normalize::kBatch || draw.normalize == Normalize::kSample;
  ScaleAndApply(state, counts && IsGrown(draw), pass, stream);
}

void Generate(const Draw& draw, const State& state, uint8_t* packed, void* stream) {
  DrawMask(draw, state, stream);
  Check(cudaMemcpyAsync(packed, state.mask, State::MaskBytes(state.cells), cudaMemcpyDeviceToDevice,
                        InOrder(stream).stream));
}

void Adopt(const Given& given, const State& state, const Pass& pass, void* stream) {
  const Gpu& gpu = CurrentGpu();
  const Queue queue = InOrder(stream);
  const uint32_t blocks = Min(CeilDiv(State::MaskWords(state.cells) / 4, kAdoptThreads),
                              gpu.multiprocessors * kTilesPerMultiprocessor);
  queue.Launch(AdoptMask, blocks, kAdoptThreads, 0, given, state,
               Workspace::Of(gpu.device, queue.stream).Tally());
  ScaleAndApply(state, false, pass, stream);
}

void Keep(const State& state, const Pass& pass, void* stream) {
  if (pass.in != pass.out) return LaunchApply(InOrder(stream), state, pass, true);
  constexpr int kNegativeByte = 0xBF;
  Check(cudaMemsetAsync(state.Scales(), kNegativeByte, sizeof(double), InOrder(stream).stream));
}

void Replay(const State& state, const Pass& pass, void* stream) {
  LaunchApply(InOrder(stream), state, pass, false);
}

void Unpack(const State& state, DType dtype, void* out, void* stream) {
  WithType(dtype, [&](auto type) {
    using T = decltype(type);
    InOrder(stream).Launch(UnpackMask<T>, CeilDiv(state.cells, kApplyThreads * kLoads<1>),
                           kApplyThreads, 0, state, static_cast<T*>(out));
  });
}

void Fetch(void* host, const void* from, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, InOrder(stream).stream));
  Check(cudaStreamSynchronize(InOrder(stream).stream));
}

}  // namespace

const Device kDevice{Drop, Generate, Adopt, Keep, Replay, Unpack, Fetch, Clear};

bool ForceStrategy(std::string_view name) {
  if (name != "auto" && name != "serial" && name != "small-tiles") return false;
  strategy = name == "auto"     ? Strategy::kAuto
             : name == "serial" ? Strategy::kSerial
                                : Strategy::kSmallTiles;
  return true;
}

}  // namespace dropblock::cuda
