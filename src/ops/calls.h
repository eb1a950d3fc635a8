// Turns an operator's Call into the parameters that a Device takes.
#pragma once

#include "core/device.h"
#include "ops/options.h"

namespace dropblock::ops {

// Sets the two numbers that make this process's masks differ from the masks of other processes with
// the same seeds. `rank` is the process's rank among the workers of a distributed job. `lineage`
// identifies a forked child, and is 0 in the original process. Call this only while no operator
// call is pending.
void SetProcessIdentity(uint32_t rank, uint64_t lineage);

// What the Python package has told the library about the thread that is making a call.
struct ThreadIdentity {
  // A number that goes into the keys of unseeded masks. Without it, threads would draw the same
  // masks, because MXNet starts each new thread's generators in the same state.
  uint64_t salt = 0;
  // Whether MXNet started this thread to run Python code, such as a CustomOp. Later calls wait for
  // the result of that code.
  bool is_callback = false;
};
ThreadIdentity& ThisThread();

const Device& DeviceOf(const Call& call);

// These return the shape of the array that holds a packed mask or a MaskState for data of shape
// `data`. A packed mask is counted in bytes, and a state in 32-bit words.
Shape PackedShape(const Sizes& data);
Shape StateShape(const Sizes& data, bool per_sample);
int64_t StateWords(const Sizes& data, bool per_sample);

// Refuses a state of any other shape than (words,).
void RequireWords(const Array& state, int64_t words, const Sizes& data);
// Returns the MaskState that lies at `words`. `data` must hold at least one cell.
MaskState StateAt(uint32_t* words, const Sizes& data, bool per_sample);
// Returns the MaskState in the array `state`, or an empty optional if the data has no cells.
std::optional<MaskState> StateOf(const Array& state, const Array& data, bool per_sample);

CellOrder OrderOf(const Call& call);

// Returns the parameters for a pass from the call's input number `input` to its output number
// `output`.
ApplyParams ApplyParamsOf(const Call& call, size_t input, size_t output, StateSource source);

// Returns the parameters for drawing a mask. The caller must still set `normalize`, any rate, share
// and counter arrays, and the scratch space. This takes no numbers from MXNet's generators.
MaskParams MaskParamsOf(const MaskOptions& options, bool always, const Sizes& data,
                        const Call& call);

// Reads the rate array and any share array, and returns the rate that they give together. On a GPU
// this waits for the device.
double FetchRate(const MaskParams& params, const Call& call);

}  // namespace dropblock::ops
