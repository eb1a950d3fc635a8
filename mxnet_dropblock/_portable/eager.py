"""The operators on arrays, on a build of MXNet that offers nothing but its public library API.

Python knows the mode of such a call, and passes it as an attribute. So the call needs none of the
built-in operators that help in a graph.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.ndarray.ndarray import _new_empty_handle

from .._runtime import registry
from .._runtime.schemas import SCHEMAS, Port, Schema
from .operators import visible

PREFIX = "_eager_"  # of each operator's name
TRAINING = "__training__"  # the attribute that holds the mode


def _copy(source: Any, target: Any) -> None:
    if target.ctx.device_type != "gpu" and target.stype == "default":
        # `target` may be a slice of an array in oneDNN's layout, which a plain write would make
        # MXNet forget, scrambling the rest. An operator in place first reorders the whole array.
        cells = target.detach()
        mx.nd.BlockGrad(cells, out=cells)
    mx.nd.identity(source, out=target)


def _run_into(
    targets: list[Any], schema: Schema, inputs: list[Any], attributes: dict[str, Any]
) -> None:
    # On the CPU a target may be in oneDNN's layout, which the library API cannot write.
    is_plain = all(each.ctx.device_type == "gpu" and each.stype == "default" for each in targets)
    if is_plain and not mx.autograd.is_recording():
        # MXNet allocates the outputs that come as empty handles.
        rest = [
            mx.nd.NDArray(_new_empty_handle()) for _ in schema.outputs(attributes)[len(targets) :]
        ]
        registry.invoke(PREFIX + schema.name, inputs, attributes, targets + rest)
        return
    outputs = registry.invoke(PREFIX + schema.name, inputs, attributes)
    for output, target in zip(visible(mx.nd, schema, attributes, outputs), targets):
        _copy(output, target)


def _array_for(port: Port, array: Any) -> Any:
    array = array.as_nd_ndarray()
    if isinstance(array, mx.nd.sparse.BaseSparseNDArray):
        return array.tostype("default")
    # Outside a graph, only a variable's gradient is ever added to. A view can do that.
    may_add = port.role == "data" and mx.autograd.is_recording() and array.grad is not None
    return array.reshape(array.shape) if may_add and array.size else array


def on_arrays(operator: str, inputs: list[Any], attributes: dict[str, Any], out: Any = None) -> Any:
    """Calls an operator as `registry.invoke` does with the full registration."""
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
