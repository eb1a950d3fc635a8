"""Hybridized nets with many layers. On the portable path, those layers share one state."""

import gc

from mxnet_dropblock import DropBlock, LinearSchedule, fuse_dropblock
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd
from mxnet.gluon import nn

from support.helpers import HYBRIDIZE_MODES, assert_same_bits, operators_in, run_script
from support.nets import chain, zeros_in

SHAPE = (4, 8, 16, 16)
LAYERS = 20  # This many layers need several copies of the noise.
in_each_graph = pytest.mark.parametrize("mode", list(HYBRIDIZE_MODES)[1:])


def tower(p=0.02, **options):
    pairs = ((nn.Activation("relu"), DropBlock(p, 2, **options)) for _ in range(LAYERS))
    return fuse_dropblock(chain(*(block for pair in pairs for block in pair)))


def record(net, x):
    x.attach_grad()
    with autograd.record():
        return net(x)


@pytest.mark.skipif(not WHY_PORTABLE, reason="only the portable path needs a shared state")
@pytest.mark.parametrize("static_alloc", [False, True])
def test_a_step_has_one_stateful_node_and_fills_one_gradient_with_zeros(static_alloc, tmp_path):
    net = tower()
    net.hybridize(static_alloc=static_alloc)
    found = operators_in(lambda: record(net, mx.nd.ones(SHAPE)).backward(), tmp_path)
    assert found["_stateless__fused_GPUDropblock"] == LAYERS
    once = found["_shared_dropblock_state"], found["_zeros_without_dtype"]
    assert once == (1, 1) and not found["_grad_add"]


class Branches(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = tower(), tower()

    def hybrid_forward(self, F, x, other):
        return self.student(x) * self.teacher(other)


def test_a_branch_that_needs_no_gradient_runs_no_backward_pass(tmp_path):
    net = Branches()
    net.hybridize()
    y = record(lambda x: net(x, mx.nd.ones(SHAPE)), mx.nd.ones(SHAPE))
    found = operators_in(y.backward, tmp_path)
    assert sum(count for name, count in found.items() if "GPUDropblock" in name) == LAYERS


@in_each_graph
def test_queued_calls_keep_their_own_masks_and_rates_after_the_net_is_gone(ctx, mode):
    def train(wait):
        schedule = LinearSchedule(4)
        net = tower(0.05, schedule=schedule, seed=1, normalize="none")
        net.hybridize(**HYBRIDIZE_MODES[mode])
        inputs, outputs = [mx.nd.ones(SHAPE) for _ in range(5)], []
        for x in inputs:
            outputs.append(record(net, x))
            wait()
            schedule.step()
        del net
        gc.collect()
        autograd.backward(outputs)
        for x, y in zip(inputs, outputs):
            assert_same_bits(x.grad.asnumpy(), y.asnumpy())
        return mx.nd.concat(*outputs, dim=0).asnumpy()

    queued = train(lambda: None)
    assert_same_bits(queued, train(mx.nd.waitall))
    fractions = (queued == 0).reshape(5, -1).mean(axis=1)
    assert fractions[0] == 0 and (np.diff(fractions) > 0).all()


@in_each_graph
def test_each_layer_draws_its_own_mask(ctx, mode):
    net = tower()
    net.hybridize(**HYBRIDIZE_MODES[mode])
    for _ in range(3):
        assert zeros_in(record(net, mx.nd.ones(SHAPE))) == pytest.approx(1 - 0.98**LAYERS, abs=0.05)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_an_attribute_of_the_users_own_may_hold_any_text(activation):
    net = fuse_dropblock(chain(nn.Activation(activation), DropBlock(0.5, 2)))
    net.hybridize()
    with mx.AttrScope(__note__="a;p=0|b\nc", ctx_group="a|b"):
        assert zeros_in(record(net, mx.nd.ones(SHAPE))) == pytest.approx(0.5, abs=0.05)


def test_a_net_works_again_after_calls_that_failed_halfway(ctx):
    printed = run_script(f"""
        from support.nets import chain
        layers = [mxnet_dropblock.DropBlock(0.02, 2, "always") for _ in range({LAYERS})]
        net, x = mxnet_dropblock.fuse_dropblock(chain(*layers)), mx.nd.ones({SHAPE}, mx.{ctx})
        net.hybridize()
        net(x).wait_to_read()
        layers[10].block_size = 2, 2, 2
        for _ in range(3):
            try:
                net(x).wait_to_read()
            except mx.MXNetError as error:
                print("block_size" in str(error))
        layers[10].block_size = 2
        print((net(x).asnumpy() == 0).mean())
    """)
    *refusals, fraction = printed.split()
    assert refusals == ["True"] * 3
    assert float(fraction) == pytest.approx(1 - 0.98**LAYERS, abs=0.05)
