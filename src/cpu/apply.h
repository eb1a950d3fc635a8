// Applying a mask on the CPU.
#pragma once

#include "core/apply/cell.h"
#include "core/apply/params.h"
#include "core/mask/state.h"
#include "cpu/half.h"

namespace dropblock::cpu {

// As in Device.
void Apply(const MaskState& state, const ApplyParams& params, void*);
void Unpack(const MaskState& state, DType dtype, void* out, void*);

// A part of a pass in which all cells share a scale.
struct CellRange {
  ApplyParams params;
  const uint8_t* mask;  // null keeps every cell
  double scale;
  uint32_t begin, end;
  bool bypass_cache;
};

// out = (kept ? in * scale : 0), one cell at a time from `begin` to `end`.
template <typename T>
DROPBLOCK_INLINE void ApplyCells(const CellRange range, size_t begin, size_t end) {
  const T* in = static_cast<const T*>(range.params.in);
  T* out = static_cast<T*>(range.params.out);
  const auto scale = Wide<T>(range.scale);
  for (size_t cell = begin; cell < end; ++cell) {
    const bool kept = !range.mask || range.mask[cell / 8] >> cell % 8 & 1;
    Wide<T> value = in[cell];
    range.params.accumulate ? ApplyToCell<true>(value, scale, kept, Wide<T>(out[cell]))
                            : ApplyToCell<false>(value, scale, kept, Wide<T>());
    out[cell] = T(value);
  }
}

}  // namespace dropblock::cpu
