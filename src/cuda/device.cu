#include "cuda/device.h"

#include <atomic>

#include "cuda/apply.cuh"
#include "cuda/paint.cuh"
#include "cuda/prepare.cuh"

namespace dropblock::cuda {

struct Tune { int tiles_per_sm = 4, max_tile = 8192, prefetch_mb = 0, mode = 128, when = 0, skip_apply = 0; } tune;

namespace {

enum class Strategy { kAuto, kSerial, kSmallTiles };
std::atomic<Strategy> strategy{Strategy::kAuto};

struct Gpu {
  int device = -1;
  int multiprocessors, l2_bytes;
  bool can_overlap;
};

// MXNet's worker threads each stay with one GPU, so this asks once per thread.
const Gpu& CurrentGpu() {
  thread_local Gpu known;
  Gpu gpu;
  Check(cudaGetDevice(&gpu.device));
  if (gpu.device != known.device) {
    Check(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, gpu.device));
    Check(cudaDeviceGetAttribute(&gpu.l2_bytes, cudaDevAttrL2CacheSize, gpu.device));
    // The code in use decides, not the card: Hopper may be running PTX for an older one.
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, Prepare));
    gpu.can_overlap = code.ptxVersion >= 90;
    known = gpu;
  }
  return known;
}

uint32_t TileWords(const Geometry& geometry, const Gpu& gpu) {
  if (strategy == Strategy::kSmallTiles) return 4;
  const uint32_t words = CeilDiv<uint32_t>(State::MaskWords(geometry.cells), gpu.multiprocessors * tune.tiles_per_sm);
  return CeilDiv(Min<uint32_t>(Max(words, 256u), tune.max_tile), 32u) * 32;
}

template <typename T, int kWidth>
void LaunchApplyAs(const Queue& queue, const State& state, const Pass& pass, bool keep) {
  const auto kernel = state.HasOneScale() ? (pass.accumulate ? Apply<T, kWidth, true, true>
                                                             : Apply<T, kWidth, true, false>)
                                          : (pass.accumulate ? Apply<T, kWidth, false, true>
                                                             : Apply<T, kWidth, false, false>);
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

void Drop(const Draw& draw, const State& state, const Pass& pass, void* stream) {
  const Gpu& gpu = CurrentGpu();
  const Law law = draw.rate_array ? Law{} : SolveLaw(draw.plane, float(draw.rate));
  Queue queue = InOrder(stream);
  queue.Launch(Prepare, 1, kPrepareThreads, 0, draw, law, state.header);

  queue.overlap = gpu.can_overlap && strategy != Strategy::kSerial;
  const uint32_t tile_words = TileWords(draw.geometry, gpu);
  const Prefetch prefetch{static_cast<const char*>(pass.in), uint32_t(Min<size_t>(state.cells * SizeOf(pass.dtype), size_t(tune.prefetch_mb) << 20)), tune.mode};
  queue.Launch(draw.geometry.run <= 32 ? Paint<true> : Paint<false>,
               CeilDiv(State::MaskWords(state.cells), tile_words), kPaintThreads,
               4 * (tile_words + 2 * kMarginWords), draw.geometry, state, draw.normalize,
               tile_words, prefetch, tune.when);
  if (!state.HasOneScale()) {
    // About eight mask words a thread.
    const uint32_t threads = Min(CeilDiv(state.group_cells.value, 32u * 32 * 8) * 32, 1024u);
    queue.Launch(ScaleEachSample, state.Groups(), threads, 0, state);
  }
  if (!tune.skip_apply) LaunchApply(queue, state, pass, false);
}

void Keep(const State& state, const Pass& pass, void* stream) {
  if (pass.in != pass.out) return LaunchApply(InOrder(stream), state, pass, true);
  Check(cudaMemsetAsync(&state.header->identity, 1, sizeof(Header::identity),
                        static_cast<cudaStream_t>(stream)));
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

}  // namespace

const Device kDevice{Drop, Keep, Replay, Unpack};

bool ForceStrategy(std::string_view name) {
  if (name != "auto" && name != "serial" && name != "small-tiles") return false;
  strategy = name == "auto"     ? Strategy::kAuto
             : name == "serial" ? Strategy::kSerial
                                : Strategy::kSmallTiles;
  return true;
}

}  // namespace dropblock::cuda
