// From an operator's call to what a device is handed.
#pragma once

#include "plugin/options.h"

namespace dropblock::plugin {

// What sets this process's masks apart from those of others with the same seeds: its rank among
// the workers, and which forked child it is, or 0. Only for use while no call is pending.
void SetProcessIdentity(uint32_t rank, uint64_t lineage);

const Device& DeviceOf(const Call& call);

Shape StateShape(const Sizes& data, bool per_sample);

// Nothing if the data is empty.
std::optional<State> StateOf(const Array& state, const Array& data, bool per_sample);

// From the first input to the first output.
Pass PassOf(const Call& call);

// Leaves the arrays and the scratch space unset.
Draw DrawOf(const MaskOptions& options, const Sizes& data, const Call& call);

// The rate that a draw's arrays hold. This waits for the device.
double FetchRate(Draw draw, const Call& call);

}  // namespace dropblock::plugin
