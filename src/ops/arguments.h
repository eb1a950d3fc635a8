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
    "How to scale the kept cells. 'batch' multiplies them by all cells / kept cells, 'sample' does "
    "the same within each sample, 'expected' multiplies them by 1 / (1 - p), and 'none' leaves "
    "them unscaled.",
    {"batch", "sample", "expected", "none"},  // in the order of Normalize
    "for no scaling, pass normalize='none'"};
inline const Argument kCalibrate{
    "calibrate", "boolean",
    "True",      "False takes the paper's formula, which ignores overlap and drops less than p.",
    {},          "for the paper's formula, pass False"};
inline const Argument kSeed{"seed", "int", nullptr,
                            "An integer from 0 to 2**64 - 1 that fixes the mask. Without a seed, "
                            "the mask depends on mx.random.seed."};
inline const Argument kSampleOffset{"sample_offset", "int", "0",
                                    "The index of data's first sample in a larger batch. The mask "
                                    "is then the matching slice of the larger batch's mask."};

inline const Argument kEdges{
    "edges",
    "str",
    "inside",
    "Whether a block lies wholly in the map, has its centre in it, or only has to touch it.",
    {"inside", "centered", "uniform"}};  // in the order of Edges
inline const Argument kBlockFraction{"block_fraction", "float or tuple of float", nullptr,
                                     "The block's size as a fraction of the map, or one fraction "
                                     "per spatial axis. Give it in place of block_size."};
inline const Argument kCount{"count", "int", nullptr,
                             "The exact number of blocks on each plane. Give it in place of p."};

// Returns a `mode` argument. It is built by a function, because operators differ in their default
// mode.
inline Argument ModeArgument(const char* default_mode, const char* description) {
  return {"mode", "str", default_mode, description, {"training", "always"}};
}

// The remaining arguments are private, so the help does not list them.
//
// True makes the hidden kState output visible, for code that runs its own backward pass.
inline const Argument kOutputState{"output_state", "boolean", "False"};
// False makes the kSetting inputs ordinary inputs in place of auxiliary states. MXNet cannot
// differentiate a foreach, while_loop or cond that holds auxiliary states.
inline const Argument kAuxiliaryRate{"auxiliary_rate", "boolean", "True"};
// Tells a backward operator whether the state has a scale for each sample.
inline const Argument kPerSample{"per_sample", "boolean", "False"};
// Tells a backward operator whether the gradient comes as two inputs, which it must add.
inline const Argument kHasAddend{"has_addend", "boolean", "False"};
// True keeps the node's outputs out of oneDNN's layouts.
inline const Argument kPlainOrder{"__plain_order__", "boolean", "False"};
// A number that goes into the key of an unseeded mask. On the portable path several nodes may take
// their random bits from one noise input (see kNoiseCells), and different salts keep their masks
// different.
inline const Argument kSalt{"__salt__", "int", "0"};

}  // namespace dropblock::ops
