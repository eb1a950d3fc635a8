"""The nets that the benchmarks time. Each is a *trunk*, which is a net without its classifier.

The nets that MXNet's model zoo lacks are defined here.
"""

from __future__ import annotations

from typing import Any, Callable

import mxnet_dropblock  # noqa: F401

from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision


def sequence(*blocks: Any) -> nn.HybridSequential:
    net = nn.HybridSequential()
    net.add(*filter(None, blocks))
    return net


def convolution(
    width: int, size: int, stride: int = 1, groups: int = 1, then: Callable[[], Any] | None = None
) -> nn.HybridSequential:
    """Returns a convolution with a BatchNorm. If `then` is given, it makes a final activation."""
    layer = nn.Conv2D(width, size, stride, size // 2, groups=groups, use_bias=False)
    return sequence(layer, nn.BatchNorm(), then and then())


def relu() -> nn.Activation:
    return nn.Activation("relu")


class Unit(nn.HybridBlock):
    def __init__(self, *branch: Any, projection: Any = None) -> None:
        super().__init__()
        self.branch, self.projection = sequence(*branch), projection

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.branch(x) + (x if self.projection is None else self.projection(x))


class Excitation(nn.HybridBlock):
    def __init__(self, width: int, squeezed: int) -> None:
        super().__init__()
        layers = nn.Conv2D(squeezed, 1), nn.Swish(), nn.Conv2D(width, 1), nn.Activation("sigmoid")
        self.gate = sequence(nn.GlobalAvgPool2D(), *layers)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.broadcast_mul(x, self.gate(x))


def darknet53() -> nn.HybridSequential:
    """Returns the DarkNet-53 of Redmon and Farhadi, "YOLOv3" (2018)."""

    def layer(*options: int) -> nn.HybridSequential:
        return convolution(*options, then=lambda: nn.LeakyReLU(0.1))

    net = sequence(layer(32, 3))
    for width, units in zip((64, 128, 256, 512, 1024), (1, 2, 8, 8, 4)):
        net.add(layer(width, 3, 2))
        net.add(*(Unit(layer(width // 2, 1), layer(width, 3)) for _ in range(units)))
    return net


def resnext50() -> nn.HybridSequential:
    """Returns the ResNeXt-50 of Xie et al., "Aggregated Residual Transformations" (2017).

    Its 3x3 convolutions have 32 groups.
    """
    net = sequence(convolution(64, 7, 2, then=relu), nn.MaxPool2D(3, 2, 1))
    for width, units in zip((128, 256, 512, 1024), (3, 4, 6, 3)):
        for index in range(units):
            stride = 2 if index == 0 and width > 128 else 1
            unit = Unit(
                convolution(width, 1, then=relu),
                convolution(width, 3, stride, 32, relu),
                convolution(2 * width, 1),
                projection=None if index else convolution(2 * width, 1, stride),
            )
            net.add(unit, relu())
    return net


def arcface50() -> nn.HybridSequential:
    """Returns the ResNet with PReLUs of Deng et al., "ArcFace" (2019), for 112x112 images."""
    net = sequence(convolution(64, 3), nn.PReLU(in_channels=64))
    for width, units in zip((64, 128, 256, 512), (3, 4, 14, 3)):
        for index in range(units):
            unit = Unit(
                nn.BatchNorm(),
                convolution(width, 3),
                nn.PReLU(in_channels=width),
                convolution(width, 3, 1 if index else 2),
                projection=None if index else convolution(width, 1, 2),
            )
            net.add(unit)
    return net


def efficientnet_b0() -> nn.HybridSequential:
    """Returns the B0 net of Tan and Le, "EfficientNet" (2019), whose activation is the swish."""
    net, before = sequence(convolution(32, 3, 2, then=nn.Swish)), 32
    widths, depths = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    sizes, strides = (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 2, 1, 2, 1)
    for width, units, size, stride in zip(widths, depths, sizes, strides):
        for index in range(units):
            inner = before if width == 16 else 6 * before
            branch = (
                convolution(inner, 1, then=nn.Swish) if inner > before else None,
                convolution(inner, size, 1 if index else stride, inner, nn.Swish),
                Excitation(inner, before // 4),
                convolution(width, 1),
            )
            net.add(Unit(*branch) if index else sequence(*branch))
            before = width
    net.add(convolution(1280, 1, then=nn.Swish))
    return net


def cifar_resnet56() -> nn.HybridSequential:
    return vision.ResNetV2(vision.BasicBlockV2, [9] * 3, [16, 16, 32, 64], thumbnail=True).features


def cifar_resnet20() -> nn.HybridSequential:
    net = vision.ResNetV1(vision.BasicBlockV1, [3] * 3, [16, 16, 32, 64], thumbnail=True)
    return net.features[:-1]


def from_zoo(name: str, end: int | None = None, **options: Any) -> Callable[[], Any]:
    """Returns a function that builds the `features` of a net from MXNet's model zoo.

    Only `features[:end]` is kept, because VGG has dense layers at the end of its features.
    """
    return lambda: vision.get_model(name, **options).features[:end]


TRUNKS = {
    "ResNet-50 v1": from_zoo("resnet50_v1"),
    "ResNet-50 v2": from_zoo("resnet50_v2"),
    "ResNet-34": from_zoo("resnet34_v1", thumbnail=True),
    "ResNet-18 v2": from_zoo("resnet18_v2"),
    "CIFAR ResNet-20": cifar_resnet20,
    "CIFAR ResNet-56": cifar_resnet56,
    "ResNeXt-50": resnext50,
    "DarkNet-53": darknet53,
    "DenseNet-121": from_zoo("densenet121"),
    "MobileNet v1": from_zoo("mobilenet1.0"),
    "MobileNet v2": from_zoo("mobilenetv2_1.0"),
    "VGG-16": from_zoo("vgg16_bn", -4),
    "ArcFace ResNet-50": arcface50,
    "EfficientNet-B0": efficientnet_b0,
}
