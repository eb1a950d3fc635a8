"""Calls the operators on arrays, outside any graph, on the portable path.

MXNet's library API does not tell an operator whether it is training. For such an *eager* call
Python knows the mode, and passes it as an attribute. So the call does not need the built-in
operators that `operators.py` puts around a node in a graph.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.ndarray.ndarray import _new_empty_handle

from .._runtime import registry
from .._runtime.schemas import SCHEMAS, Port, Schema
from .operators import visible

PREFIX = "_eager_"  # The library registers each operator's eager form with this before its name.
TRAINING = "__training__"  # This attribute tells the operator whether it is training.


def _copy(source: Any, target: Any) -> None:
    if target.ctx.device_type != "gpu" and target.stype == "default":
        # `target` may be a slice of an array in oneDNN's layout. A plain write would make MXNet
        # forget that layout, which scrambles the rest of the array. Running an operator in place
        # first makes MXNet reorder the whole array into the ordinary layout.
        cells = target.detach()
        mx.nd.BlockGrad(cells, out=cells)
    mx.nd.identity(source, out=target)


def _run_into(
    targets: list[Any], schema: Schema, inputs: list[Any], attributes: dict[str, Any]
) -> None:
    """Runs an operator, and leaves its outputs in `targets`, which the caller gave as ``out=``."""
    # On the CPU a target may be in oneDNN's layout, which the library API cannot write.
    is_plain = all(each.ctx.device_type == "gpu" and each.stype == "default" for each in targets)
    if is_plain and not mx.autograd.is_recording():
        # MXNet wants the hidden outputs too. It allocates any that we pass as an empty handle.
        rest = [
            mx.nd.NDArray(_new_empty_handle()) for _ in schema.outputs(attributes)[len(targets) :]
        ]
        registry.invoke(PREFIX + schema.name, inputs, attributes, targets + rest)
        return
    outputs = registry.invoke(PREFIX + schema.name, inputs, attributes)
    for output, target in zip(visible(mx.nd, schema, attributes, outputs), targets):
        _copy(output, target)


def _array_for(port: Port, array: Any) -> Any:
    """Returns an input as the library API can take it: as a dense ``mx.nd.NDArray``."""
    array = array.as_nd_ndarray()
    if isinstance(array, mx.nd.sparse.BaseSparseNDArray):
        return array.tostype("default")
    # A library's operator can only overwrite a gradient, but MXNet may ask it to add to one.
    # Outside a graph, that happens only for an array with an attached gradient. Such an array goes
    # through a reshape, whose backward pass does the adding.
    may_add = port.role == "data" and mx.autograd.is_recording() and array.grad is not None
    return array.reshape(array.shape) if may_add and array.size else array


def on_arrays(operator: str, inputs: list[Any], attributes: dict[str, Any], out: Any = None) -> Any:
    """Calls an operator on arrays. This takes the place of `registry.invoke` on this path."""
    schema = SCHEMAS[operator]
    attributes = {**attributes, TRAINING: bool(mx.autograd.is_training())}
    arrays = list(map(_array_for, schema.inputs(attributes), inputs))
    if out is not None:
        _run_into(
            list(out) if isinstance(out, (list, tuple)) else [out], schema, arrays, attributes
        )
        return out
    outputs = registry.invoke(PREFIX + operator, arrays, attributes)
    outputs = visible(mx.nd, schema, attributes, outputs)
    if isinstance(inputs[0], mx.np.ndarray):
        outputs = [output.as_np_ndarray() for output in outputs]
    return outputs if len(outputs) > 1 else outputs[0]
