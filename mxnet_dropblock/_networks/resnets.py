"""The ResNets that `add_dropblock` knows, and the places for layers in their units."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mxnet.gluon import nn

from .._gluon import blocks, splicing

Place = Callable[[Any], Any]  # puts a layer there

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
    """The units of each stage, in order."""
    parents, stages = set(), []
    for path, block in blocks.walk(net):
        if isinstance(block, (nn.Sequential, nn.HybridSequential)):
            units = [child for child in block._children.values() if _family(child)]
            if units:
                stages.append(units)
                parents.add(path.rpartition(".")[0])
    if not stages:
        raise ValueError(
            f"net must be a ResNet v1, v2 or v1b of MXNet or GluonCV, got {type(net).__name__}; "
            "for another network, name the blocks to follow with after="
        )
    if len(parents) > 1:
        raise ValueError(f"net has ResNet stages under each of {sorted(parents)}: pass one of them")
    return stages


def places_in(unit: Any, shortcut: bool) -> list[Place]:
    """One place for each convolution of the branch, and then the shortcut's."""
    family, bottleneck = _family(unit), hasattr(unit, "conv3")
    if family == "v1":
        layers = list(unit.body._children.values())
        ends = [*(layer for layer in layers if isinstance(layer, nn.Activation)), layers[-1]]
    elif family == "v1b":
        ends = [unit.relu1, unit.relu2, unit.bn3] if bottleneck else [unit.relu1, unit.bn2]
    else:
        # Its ReLUs are not blocks. Dropping before a ReLU is the same as dropping after it.
        ends = [unit.bn2, unit.bn3, unit.conv3] if bottleneck else [unit.bn2, unit.conv2]
    places: list[Place] = [functools.partial(splicing.Splice, block) for block in ends]

    if shortcut and unit.downsample is not None:
        places.append(functools.partial(splicing.Splice, unit.downsample))
    elif shortcut and family == "v2":
        places.append(functools.partial(splicing.Splice, unit, on_shortcut=True))
    elif shortcut:
        places.append(functools.partial(setattr, unit, "downsample"))
    return places
