"""Small networks, written in the many ways that people write them."""

import mxnet as mx
from mxnet import gluon, nd
from mxnet.gluon import nn

from support.nets import chain


def convolution(stride=1, activation="relu", kernel=3, **options):
    blocks = [nn.Conv2D(8, kernel, stride, kernel // 2, **options)]
    blocks.append(nn.BatchNorm(axis=3 if options.get("layout") == "NHWC" else 1))
    return chain(*blocks, *([nn.Activation(activation)] if activation else []))


class Net(gluon.HybridBlock):
    """`code` gets the block itself, F and the inputs."""

    def __init__(self, code, **children):
        super().__init__()
        self.code = code
        for name, child in children.items():
            setattr(self, name, child)

    def hybrid_forward(self, F, x):
        return self.code(self, F, x)


def branch():
    return chain(convolution(), convolution(activation=None))


def post_activation(self, F, x):
    return F.relu(x + self.body(x))


def in_function(self, F, x):
    self.calls = getattr(self, "calls", 0) + 1
    return F.elemwise_add(self.body(x), x)


def shared_relu(self, F, x):
    return self.relu(self.b(self.relu(self.a(x))) + x)


def functional(self, F, x):
    return self.b(F.relu(self.a(F.relu(x)))) + x


def squeezed(self, F, x):
    y = self.body(x)
    return x + F.broadcast_mul(y, F.sigmoid(self.gate(F.mean(y, (2, 3), keepdims=True))))


def scaled(self, F, x):
    return x + 0.1 * self.body(x)


def iterated(self, F, x):
    y = x
    for block in self.body:
        y = block(y)
    return x + y


def swish(self, F, x):
    y = self.a(x)
    return self.b(y * F.sigmoid(y)) + x


def _two():
    return {name: convolution(activation=None) for name in "ab"}


class Imperative(gluon.Block):
    """As the textbooks have it, with mx.nd."""

    def __init__(self):
        super().__init__()
        self.a, self.b = _two().values()

    def forward(self, x):
        return mx.nd.relu(self.b(nd.relu(self.a(x))) + x)


# Each has two convolutions and an identity shortcut, and so gets three layers.
UNITS = {
    "post-activation": lambda: Net(post_activation, body=branch()),
    "elemwise_add": lambda: Net(in_function, body=branch()),
    "shared ReLU": lambda: Net(shared_relu, relu=nn.Activation("relu"), **_two()),
    "F.relu first": lambda: Net(functional, **_two()),
    "squeezed": lambda: Net(squeezed, body=branch(), gate=convolution(kernel=1)),
    "scaled": lambda: Net(scaled, body=branch()),
    "iterated": lambda: Net(iterated, body=branch()),
}


def staged(make_unit, container=nn.HybridSequential):
    """Three resolutions, with a unit at each."""
    net = container()
    for stride in (1, 2, 2):
        net.add(convolution(stride), make_unit())
    return net


def _flat(self, F, x):
    for down, body in zip(self.downs, self.bodies):
        x = down(x)
        x = x + body(x)
    return x


def flat():
    """All its additions are in one method."""
    downs = chain(*(convolution(stride) for stride in (1, 2, 2)))
    return Net(_flat, downs=downs, bodies=chain(branch(), branch(), branch()))


def plain(**options):
    """No residual unit, and a classifier that is a convolution too."""
    blocks = [convolution(stride, **options) for stride in (1, 2, 1, 2, 1)]
    return chain(*blocks, nn.GlobalAvgPool2D(**options), convolution(kernel=1, **options))
