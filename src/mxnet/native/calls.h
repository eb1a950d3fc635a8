// From the arguments of MXNet's compute functions to a Call.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/operator.h"

namespace dropblock::native {

ops::Call CallOf(const ops::Operator& op, const wheel::OpContext& context,
                 const std::vector<wheel::TBlob>& inputs, const std::vector<ops::Request>& requests,
                 const std::vector<wheel::TBlob>& outputs);

// For the CPU, where arrays may be in oneDNN's layouts. If all the data has the same one, the call
// works in that, and its outputs get it too. Otherwise all is made plain.
ops::Call CallOf(const ops::Operator& op, const wheel::OpContext& context,
                 const std::vector<wheel::NDArray>& inputs,
                 const std::vector<ops::Request>& requests,
                 const std::vector<wheel::NDArray>& outputs);

}  // namespace dropblock::native
