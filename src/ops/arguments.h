// The arguments that several operators take, with their defaults and their help.
#pragma once

#include "ops/attributes.h"

namespace dropblock::ops {

inline const Argument kP{"p", "float", "0.5", "The expected fraction of cells dropped, 0 to 1."};
inline const Argument kKeepProb{"keep_prob", "float", nullptr,
                                "1 - p. Give at most one of the two."};
inline const Argument kBlockSize{
    "block_size", "int or tuple of int",
    "3",          "The size of a block, or one size per spatial axis. Clipped to the map.",
    {},           "to drop nothing, pass p=0"};
inline const Argument kAxes{"axes", "tuple of int", "()",
                            "Axes of data along which one mask is shared."};
inline const Argument kLayout{"layout",
                              "str",
                              nullptr,
                              "The order of data's axes. By default channels come first.",
                              {"NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"}};
inline const Argument kNormalize{
    "normalize",
    "str",
    "batch",
    "Scale by cells / kept cells of the tensor or of each sample, by 1 / (1 - p), or not.",
    {"batch", "sample", "expected", "none"},  // in the order of Normalize
    "for no scaling, pass normalize='none'"};
inline const Argument kCalibrate{
    "calibrate", "boolean",
    "True",      "False takes the paper's formula, which ignores overlap and drops less than p.",
    {},          "for the paper's formula, pass False"};
inline const Argument kSeed{"seed", "int", nullptr,
                            "0 to 2**64 - 1. Fixes the mask. Without it, mx.random.seed governs."};
inline const Argument kSampleOffset{
    "sample_offset", "int", "0",
    "The index of data's first sample in a larger batch, whose mask is then sliced."};

inline const Argument kEdges{
    "edges",
    "str",
    "inside",
    "Whether a block lies wholly in the map, has its centre in it, or only has to touch it.",
    {"inside", "centered", "uniform"}};  // in the order of Edges
inline const Argument kBlockFraction{
    "block_fraction", "float or tuple of float", nullptr,
    "In place of block_size: the block's share of the map, or one share per spatial axis."};
inline const Argument kCount{"count", "int", nullptr,
                             "In place of p: exactly this many blocks on each plane."};

// Each operator has its own default mode.
inline Argument ModeArgument(const char* default_mode, const char* description) {
  return {"mode", "str", default_mode, description, {"training", "always"}};
}

// Shows the kState output, for code that runs its own backward pass.
inline const Argument kOutputState{"output_state", "boolean", "False"};
// False makes the kSetting inputs ordinary ones. MXNet cannot differentiate a foreach, while_loop
// or cond that holds auxiliary states.
inline const Argument kAuxiliaryRate{"auxiliary_rate", "boolean", "True"};
// For a backward operator: whether the state has a scale for each sample.
inline const Argument kPerSample{"per_sample", "boolean", "False"};
// For a backward operator: whether the gradient comes as two inputs, which it adds.
inline const Argument kHasAddend{"has_addend", "boolean", "False"};
// Keeps the node's outputs out of oneDNN's layouts.
inline const Argument kPlainOrder{"__plain_order__", "boolean", "False"};
// On the portable path, this sets apart the masks of nodes that share their noise.
inline const Argument kSalt{"__salt__", "int", "0"};

}  // namespace dropblock::ops
