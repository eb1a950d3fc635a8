"""Small graphs with layers, and a comparison of each fused with the same unfused."""

from mxnet_dropblock import DropBlock, fuse_dropblock

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from support.helpers import array, assert_same_bits, noise
from support.nets import count_nodes

SHAPE = (3, 16, 6, 7)
STATIC = {"static_alloc": True, "static_shape": True}
relu = mx.sym.relu


def leaky(x):
    return mx.sym.LeakyReLU(x, slope=float(np.float16(0.1)))  # the same number in every type


def clip(x):
    return mx.sym.clip(x, -0.3, 1.1)


ACTIVATIONS = [relu, leaky, clip]


def cast(x):
    return mx.sym.Cast(x * 2, "float32")


def amp_sum(*operands):
    return mx.sym.elemwise_add(*mx.sym.amp_multicast(*operands, num_outputs=2))


# Each with the number of fused nodes, and of layers left alone. `d` and `e` are layers.
FORMS = {
    "relu before": (lambda d, e, a, b: [d(relu(a)), b * 2], 1, 0),
    # On a GPU, this one would ignore grad_req='add' if it stood unfused at an input.
    "activation": (lambda d, e, a, b: [d(mx.sym.Activation(a * 2, "relu")), b * 2], 1, 0),
    "relu after": (lambda d, e, a, b: [relu(d(a)), b * 2], 1, 0),
    "left": (lambda d, e, a, b: [d(a) + b * 2], 1, 0),
    "right and relu": (lambda d, e, a, b: [relu(a * 2 + d(b))], 1, 0),
    "both": (lambda d, e, a, b: [mx.sym.add_n(d(a), e(b))], 1, 0),
    "both and relu": (lambda d, e, a, b: [relu(d(a) + e(b))], 1, 0),
    "one layer twice": (lambda d, e, a, b: [relu(d(a) + d(b))], 1, 0),
    "one tensor twice": (lambda d, e, a, b: [relu(d(a) + e(a)), b * 2], 1, 0),
    "two consumers": (lambda d, e, a, b: [(y := relu(d(a) + e(b))) * 2, mx.sym.negative(y)], 1, 0),
    "sum is an output": (lambda d, e, a, b: [relu(y := d(a) + e(b)), y], 1, 0),
    "layer is an output": (lambda d, e, a, b: [(y := d(a)) + e(b), y], 1, 1),
    "layer between its own": (lambda d, e, a, b: [d(a) + mx.sym.flip(d(b), 3)], 0, 2),
    "three gradients": (lambda d, e, a, b: [d(a) + mx.sym.flip(a, 3), a * 2, b * 2], 0, 1),
    "ten gradients": (lambda d, e, a, b: [relu(d(a)) for _ in range(10)] + [e(a) + b], 10, 1),
    "broadcast": (lambda d, e, a, b: [mx.sym.broadcast_add(d(a), b)], 0, 1),
    "idle casts": (lambda d, e, a, b: [amp_sum(d(cast(a)), e(cast(b)))], 1, 0),
    "casts that may count": (lambda d, e, a, b: [amp_sum(d(cast(a)), e(b))], 0, 2),
    "branch ends in a relu": (lambda d, e, a, b: [d(relu(a * 2)) + b * 2], 1, 0),
    "leaky before": (lambda d, e, a, b: [d(leaky(a)), b * 2], 1, 0),
    "leaky after": (lambda d, e, a, b: [leaky(d(a * 2)), b * 2], 1, 0),
    "branch ends in a leaky": (lambda d, e, a, b: [e(a) + d(leaky(b))], 1, 0),
    "negative slope": (lambda d, e, a, b: [d(mx.sym.LeakyReLU(a * 2, slope=-1)), b * 2], 0, 1),
    "elu": (lambda d, e, a, b: [d(mx.sym.LeakyReLU(a * 2, act_type="elu")), b * 2], 0, 1),
    # MXNet's own ignores grad_req='add' if it stands at an input.
    "clip before": (lambda d, e, a, b: [d(clip(a * 2)), b * 2], 1, 0),
    "both and clip": (lambda d, e, a, b: [clip(d(a) + e(b))], 1, 0),
    "tanh": (lambda d, e, a, b: [d(mx.sym.Activation(a * 2, "tanh")), b * 2], 0, 1),
}


class Net(gluon.HybridBlock):
    def __init__(self, form, *layers):
        super().__init__()
        self.form, self.layers = form, layers
        for layer in layers:
            self.register_child(layer)

    def hybrid_forward(self, F, *inputs):
        return self.form(*self.layers, *inputs)


def two_layers(form, **options):
    return Net(form, DropBlock(0.3, 3, seed=1, **options), DropBlock(0.2, 2, seed=2, **options))


def steps(net, inputs, grad_req="write", modes=(True, False, True), between=lambda: None):
    """All outputs and gradients, and then each layer's count of masks."""
    inputs, results = [each.detach() for each in inputs], []
    for each in inputs:
        each.attach_grad(grad_req)
    for step, training in enumerate(modes):
        if step and training != modes[step - 1]:
            mx.nd.waitall()  # or under static_shape, MXNet changes the mode of pending calls too
        with autograd.record(train_mode=training):
            outputs = net(*inputs)
        heads = [array(noise(y.shape, y.dtype, step + at)) for at, y in enumerate(outputs)]
        autograd.backward(outputs, heads, train_mode=training)
        results += [each.copy() for each in (*outputs, *(x.grad for x in inputs))]
        between()
    # MXNet's own ReLUs disagree on the sign of a zero, and adding 0 makes it positive.
    return [each.asnumpy() + 0 for each in results], [x._record.progress.calls for x in net.layers]


def assert_fusing_changes_nothing(make, inputs, flags=STATIC, run=steps, **options):
    plain, fused = make(), fuse_dropblock(make())
    for net in (plain, fused):
        net.hybridize(**flags)
    (expected, counts), (actual, fused_counts) = (run(n, inputs, **options) for n in (plain, fused))
    for one, other in zip(actual, expected):
        assert_same_bits(one, other)
    assert fused_counts == counts and count_nodes(plain._cached_graph[1])[0] == 0
    return count_nodes(fused._cached_graph[1])


def operands(shape=SHAPE, dtype="float32"):
    return [array(noise(shape, dtype, seed)) for seed in (10, 11)]
