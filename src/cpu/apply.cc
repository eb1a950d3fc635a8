#include "cpu/apply.h"

#include <sys/mman.h>

#include "cpu/kernels.h"
#include "cpu/order.h"
#include "cpu/threads.h"

namespace dropblock::cpu {
namespace {

// An output this large will have left most caches before it is read. So its stores bypass the
// caches, which also saves the read of each cache line that comes before an ordinary store.
constexpr size_t kBypassCacheBytes = 16 << 20;

}  // namespace

void AdviseHugePages(void* out, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(out);
  const uintptr_t begin = CeilDiv(address, kHugePage) * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

void Apply(const MaskState& state, const ApplyParams& params, void*) {
  const MaskInOrder mask(state, params.source, params.order);
  const bool identity = state.IsIdentity();
  const size_t size = SizeOf(params.dtype);
  if (params.in != params.out) AdviseHugePages(params.out, state.cells * size);
  if (identity && !params.accumulate) {
    if (params.in == params.out) return;
    return SplitCells(state.cells, [&](uint32_t begin, uint32_t end) {
      memcpy(static_cast<char*>(params.out) + begin * size,
             static_cast<const char*>(params.in) + begin * size, (end - begin) * size);
    });
  }
  const Kernels& kernels = ChosenKernels();
  const bool bypass_cache = params.in != params.out && state.cells * size >= kBypassCacheBytes;
  const auto work = [&](uint32_t begin, uint32_t end) {
    mask.Finish(begin, end);
    for (uint32_t group = state.group_cells.Divide(begin); begin < end; ++group) {
      const uint32_t stop = Min(end, (group + 1) * state.group_cells.value);
      kernels.apply(
          {params, mask.Bits(), identity ? 1 : state.Scales()[group], begin, stop, bypass_cache});
      begin = stop;
    }
  };
  SplitCells(state.cells, work, MaskInOrder::Granule(params.order));
}

void Unpack(const MaskState& state, DType dtype, void* out, void*) {
  WithType(dtype, [&](auto type) {
    using T = decltype(type);
    const T values[2] = {T(state.IsIdentity() ? 1.0f : 0.0f), T(1.0f)};
    const uint32_t* mask = state.mask;
    SplitCells(state.cells, [&](uint32_t begin, uint32_t end) {
      for (size_t cell = begin; cell < end; ++cell) {
        static_cast<T*>(out)[cell] = values[mask[cell / 32] >> cell % 32 & 1];
      }
    });
  });
}

}  // namespace dropblock::cpu
