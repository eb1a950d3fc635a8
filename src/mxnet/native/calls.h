// Turns the arguments of MXNet's compute functions into a Call.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/operator.h"

namespace dropblock::native {

ops::Call CallOf(const ops::Operator& op, const wheel::OpContext& context,
                 const std::vector<wheel::TBlob>& inputs, const std::vector<ops::Request>& requests,
                 const std::vector<wheel::TBlob>& outputs);

// This overload is for the CPU, where arrays may be in oneDNN's layouts. The call works in the
// layout of its data, and gives its kData outputs that layout too. If that is not possible, the
// call works on all arrays in the plain row-major layout.
ops::Call CallOf(const ops::Operator& op, const wheel::OpContext& context,
                 const std::vector<wheel::NDArray>& inputs,
                 const std::vector<ops::Request>& requests,
                 const std::vector<wheel::NDArray>& outputs);

}  // namespace dropblock::native
