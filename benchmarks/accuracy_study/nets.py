"""The accuracy study's nets. A classifier is a sequence whose last block is its dense layer."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Iterator

import mxnet_dropblock  # noqa: F401

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

TIMM_NAMES = {"gamma": "weight", "beta": "bias"}


def convolution(width: int, size: int = 3, stride: int = 1) -> nn.Conv2D:
    return nn.Conv2D(width, size, stride, size // 2, use_bias=False)


def classifier(classes: int, width: int) -> nn.Dense:
    return nn.Dense(classes, weight_initializer=mx.init.Uniform(width**-0.5))


class Unit(nn.HybridBlock):
    """A pre-activation residual unit.

    The projection on its shortcut takes the unit's raw input. In the model zoo's unit, the
    projection takes the input after the first BatchNorm and ReLU.
    """

    def __init__(self, width: int, stride: int = 1, projects: bool = False) -> None:
        super().__init__()
        self.branch = nn.HybridSequential()
        for each in (convolution(width, 3, stride), convolution(width)):
            self.branch.add(nn.BatchNorm(), nn.Activation("relu"), each)
        self.projection = convolution(width, 1, stride) if projects else None

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.branch(x) + (x if self.projection is None else self.projection(x))


def resnet(classes: int, units: int, widening: int = 1) -> nn.HybridSequential:
    """Returns a pre-activation ResNet with `units` units in each stage, `net[1]` to `net[3]`."""
    net = nn.HybridSequential()
    net.add(convolution(16))
    for width, stride in ((16 * widening, 1), (32 * widening, 2), (64 * widening, 2)):
        stage = nn.HybridSequential()
        stage.add(Unit(width, stride, width > 16), *(Unit(width) for _ in range(units - 1)))
        net.add(stage)
    net.add(nn.BatchNorm(), nn.Activation("relu"), nn.GlobalAvgPool2D(), classifier(classes, width))
    return net


def vgg11(classes: int) -> nn.HybridSequential:
    """Returns VGG-11 in the form that is usual on CIFAR, with BatchNorm and one dense layer."""
    net = nn.HybridSequential()
    for stage, widths in enumerate([[64], [128], [256, 256], [512, 512], [512, 512]], 1):
        for width in widths:
            net.add(convolution(width), nn.BatchNorm(), nn.Activation("relu"))
        net.add(nn.MaxPool2D() if stage < 5 else nn.GlobalAvgPool2D())
    net.add(classifier(classes, 512))
    return net


class Segmenter(nn.HybridBlock):
    """A ResNet with a decoder, which predicts a class for each pixel.

    The decoder starts from the last stage's feature map. For each earlier stage, it doubles the
    map's height and width, and adds that stage's map.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stem, self.stages = convolution(16, 3, 2), nn.HybridSequential()
        self.laterals, self.head = nn.HybridSequential(), nn.HybridSequential()
        for width, stride in ((16, 1), (32, 2), (64, 2), (128, 2)):
            self.stages.add(Unit(width, stride, stride > 1))
            self.laterals.add(nn.HybridSequential())
            self.laterals[-1].add(nn.BatchNorm(), nn.Activation("relu"), convolution(16, 1))
        self.head.add(convolution(16), nn.BatchNorm(), nn.Activation("relu"), nn.Conv2D(classes, 1))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        def doubled(x: Any) -> Any:
            return F.contrib.BilinearResize2D(x, scale_height=2, scale_width=2, align_corners=False)

        x, maps = self.stem(x), []
        for stage, lateral in zip(self.stages, self.laterals):
            x = stage(x)
            maps.append(lateral(x))
        x = maps.pop()
        while maps:
            x = doubled(x) + maps.pop()
        return doubled(self.head(x))


def resnet18(classes: int) -> nn.HybridSequential:
    """Returns the ResNet-18 of MXNet's model zoo, which has the same layers as timm's ResNet-18."""
    net = nn.HybridSequential()
    net.add(vision.resnet18_v1().features, classifier(classes, 512))
    return net


def timm_layers(features: nn.HybridSequential) -> Iterator[tuple[str, nn.HybridBlock]]:
    """Yields each layer of the model zoo's ResNet-18 that has parameters, with its name in timm."""
    yield from (("conv1", features[0]), ("bn1", features[1]))
    for stage in range(1, 5):
        for index, unit in enumerate(features[3 + stage]):
            names = "conv1", "bn1", "conv2", "bn2", "downsample.0", "downsample.1"
            layers = [each for each in (*unit.body, *(unit.downsample or ())) if each.params.keys()]
            yield from ((f"layer{stage}.{index}.{n}", each) for n, each in zip(names, layers))


def load_timm_weights(net: nn.HybridSequential, path: Path) -> None:
    """Loads a float32 safetensors file into a net from `resnet18`, apart from its dense layer."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        entries = json.loads(data[8:start])
        for name, layer in timm_layers(net[0]):
            for key, parameter in layer.params.items():
                key = key[len(layer.prefix) :]
                entry = entries[f"{name}.{TIMM_NAMES.get(key, key)}"]
                if (entry["dtype"], tuple(entry["shape"])) != ("F32", parameter.shape):
                    raise ValueError(f"{name} is {entry['dtype']} of shape {entry['shape']}")
                offset, size = start + entry["data_offsets"][0], math.prod(parameter.shape)
                values = np.frombuffer(data, "<f4", size, offset).reshape(parameter.shape)
                parameter.set_data(mx.nd.array(values))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"--weights must be the file model.safetensors of timm's ResNet-18, got {path}: "
            f"{type(error).__name__}: {error}"
        ) from None
