// Applying a mask on the CPU.
#pragma once

#include "core/apply/cell.h"
#include "core/apply/params.h"
#include "core/mask/state.h"
#include "cpu/half.h"

namespace dropblock::cpu {

// These implement `apply` and `unpack` of Device (core/device.h).
void Apply(const MaskState& state, const ApplyParams& params, void*);
void Unpack(const MaskState& state, DType dtype, void* out, void*);

// Asks Linux to back an output array with huge pages, as NumPy does. MXNet takes each new CPU array
// from malloc, and a large array arrives with none of its pages mapped. Faulting the pages in 4 KB
// at a time would take as long as copying the array several times.
void AdviseHugePages(void* out, size_t bytes);

// Whether the mask keeps `cell`. A null mask keeps every cell.
DROPBLOCK_INLINE bool IsKept(const uint8_t* mask, size_t cell) {
  return !mask || mask[cell / 8] >> cell % 8 & 1;
}

// A range of cells that share one scale, with all that a kernel needs to apply the mask to them.
struct CellRange {
  ApplyParams params;
  const uint8_t* mask;
  double scale;
  uint32_t begin, end;
  bool bypass_cache;
};

// Computes out = (kept ? in * scale : 0), one cell at a time from `begin` to `end`.
template <typename T>
void ApplyCells(const CellRange range, size_t begin, size_t end) {
  const T* in = static_cast<const T*>(range.params.in);
  T* out = static_cast<T*>(range.params.out);
  const auto scale = Wide<T>(range.scale);
  for (size_t cell = begin; cell < end; ++cell) {
    Wide<T> value = in[cell];
    ApplyToCell(value, scale, IsKept(range.mask, cell));
    if (range.params.accumulate) AddToCell<RoundingTo<T>>(value, Wide<T>(out[cell]));
    out[cell] = T(value);
  }
}

}  // namespace dropblock::cpu
