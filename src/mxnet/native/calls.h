// From the arguments of MXNet's compute functions to a Call.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/operator.h"

namespace dropblock::native {

ops::Call CallOf(const ops::Operator& op, const wheel::OpContext& context,
                 const std::vector<wheel::TBlob>& inputs, const std::vector<ops::Request>& requests,
                 const std::vector<wheel::TBlob>& outputs);

// For the CPU, where arrays may be in oneDNN's layouts. The call works in that of its data, and its
// outputs get it too. Where that cannot be, all is made plain.
ops::Call CallOf(const ops::Operator& op, const wheel::OpContext& context,
                 const std::vector<wheel::NDArray>& inputs,
                 const std::vector<ops::Request>& requests,
                 const std::vector<wheel::NDArray>& outputs);

}  // namespace dropblock::native
