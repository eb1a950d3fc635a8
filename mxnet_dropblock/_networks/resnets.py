"""The places in the model zoos' ResNets, which are known by their classes.

The graph shows the same places. But saved states hold the layers' paths, and seeds follow their
order, so these nets keep the paths and the order of the first release.
"""

from __future__ import annotations

from typing import Any

from mxnet.gluon import nn

from .._gluon import blocks, shortcuts, splicing

_ZOOS = ("mxnet.gluon.model_zoo.vision.resnet", "gluoncv.model_zoo.resnet")
# By where a unit's hybrid_forward was written, so a subclass counts unless it has its own.
_FAMILIES = {
    **{
        f"{zoo}.{unit}V{version}": f"v{version}"
        for zoo in _ZOOS
        for unit in ("BasicBlock", "Bottleneck")
        for version in (1, 2)
    },
    "gluoncv.model_zoo.cifarresnet.CIFARBasicBlockV1": "v1",
    "gluoncv.model_zoo.cifarresnet.CIFARBasicBlockV2": "v2",
    "gluoncv.model_zoo.resnetv1b.BasicBlockV1b": "v1b",
    "gluoncv.model_zoo.resnetv1b.BottleneckV1b": "v1b",
}


def _family(block: Any) -> str | None:
    forward: Any = getattr(type(block), "hybrid_forward", None)
    return forward and _FAMILIES.get(f"{forward.__module__}.{forward.__qualname__.split('.')[0]}")


def find_stages(net: Any) -> list[list[Any]]:
    """The units of each stage, in order. Empty unless the net holds just one such ResNet."""
    parents, stages = set(), []
    for path, block in blocks.walk(net):
        if isinstance(block, (nn.Sequential, nn.HybridSequential)):
            units = [child for child in block._children.values() if _family(child)]
            if units:
                stages.append(units)
                parents.add(path.rpartition(".")[0])
    return stages if len(parents) == 1 else []


def ends_in(unit: Any) -> list[Any]:
    """The blocks that get a layer behind them, one for each convolution of the branch."""
    family, bottleneck = _family(unit), hasattr(unit, "conv3")
    if family == "v1":
        layers = list(unit.body._children.values())
        return [*(layer for layer in layers if isinstance(layer, nn.Activation)), layers[-1]]
    if family == "v1b":
        return [unit.relu1, unit.relu2, unit.bn3] if bottleneck else [unit.relu1, unit.bn2]
    # Its ReLUs are not blocks. Dropping before a ReLU is the same as dropping after it.
    return [unit.bn2, unit.bn3, unit.conv3] if bottleneck else [unit.bn2, unit.conv2]


def splice_shortcut_of_v2(unit: Any, layer: Any) -> splicing.Splice:
    return shortcuts.OnInput(unit, layer, ["bn1"], key=splicing.KEY)


class _AsProjection:
    """A unit of v1 applies its `downsample` to the shortcut, if it has one."""

    def __init__(self, unit: Any, layer: Any) -> None:
        self._unit, unit.downsample = unit, layer

    def undo(self) -> None:
        remove_projection(self._unit)


def remove_projection(unit: Any) -> Any:
    vars(unit)["downsample"] = None
    return unit._children.pop("downsample")


def splice_identity(unit: Any, layer: Any) -> Any:
    return (splice_shortcut_of_v2 if _family(unit) == "v2" else _AsProjection)(unit, layer)
