// From an operator's call to what a device is handed.
#pragma once

#include "core/device.h"
#include "ops/options.h"

namespace dropblock::ops {

// What sets this process's masks apart from those of others with the same seeds: its rank among
// the workers, and which forked child it is, or 0. Only for use while no call is pending.
void SetProcessIdentity(uint32_t rank, uint64_t lineage);

// What the package knows of the thread that is making a call.
struct ThreadIdentity {
  // MXNet starts each new thread's generators alike, so this goes into the keys of unseeded masks.
  uint64_t salt = 0;
  // Whether it is one of MXNet's own, which run Python code while later calls wait for the result.
  bool is_callback = false;
};
ThreadIdentity& ThisThread();

const Device& DeviceOf(const Call& call);

// Of the arrays that hold a packed mask, in bytes, and a MaskState, in words.
Shape PackedShape(const Sizes& data);
Shape StateShape(const Sizes& data, bool per_sample);
int64_t StateWords(const Sizes& data, bool per_sample);

// Refuses a state of any other shape than (words,).
void RequireWords(const Array& state, int64_t words, const Sizes& data);
// `data` must hold a cell.
MaskState StateAt(uint32_t* words, const Sizes& data, bool per_sample);
// Nothing if the data is empty.
std::optional<MaskState> StateOf(const Array& state, const Array& data, bool per_sample);

CellOrder OrderOf(const Call& call);

// For a pass from one of the call's inputs to one of its outputs.
ApplyParams ApplyParamsOf(const Call& call, size_t input, size_t output, StateSource source);

// Leaves the arrays and the scratch space unset, and takes no random numbers yet.
MaskParams MaskParamsOf(const MaskOptions& options, bool always, const Sizes& data,
                        const Call& call);

// The rate that the rate and share arrays make. This waits for the device.
double FetchRate(const MaskParams& params, const Call& call);

}  // namespace dropblock::ops
