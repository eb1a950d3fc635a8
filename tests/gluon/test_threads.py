"""Layers that are called from more than one thread."""

from concurrent.futures import ThreadPoolExecutor

from mxnet_dropblock import DropBlock

import mxnet as mx
import pytest

from support.helpers import in_training, run_script
from support.nets import SHAPE, chain


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_a_new_thread_for_each_step_draws_new_masks_that_the_seed_governs(ctx, is_hybridized):
    net = chain(DropBlock(0.3, 3))
    net.hybridize(is_hybridized)

    def mask():
        return in_training(net, mx.nd.ones(SHAPE, ctx)).tobytes()

    def run(seed):
        mx.random.seed(seed)
        return [in_new_thread(mask) for _ in range(3)]

    first = run(1)
    assert run(1) == first and len({*first, *run(2)}) == 6


def test_a_thread_that_seeds_itself_draws_as_the_main_one_would(ctx, steady_generator):
    layer = DropBlock(0.3, 3)

    def mask():
        in_training(layer, mx.nd.ones(SHAPE, ctx))
        mx.random.seed(4)
        return in_training(layer, mx.nd.ones(SHAPE, ctx)).tobytes()

    assert in_new_thread(mask) == mask()


@pytest.mark.parametrize("options", ["seed=1", "ramp=30"])
def test_a_layer_in_a_functions_backward_does_not_wait_for_the_next_step(options):
    """Gradient checkpointing is written so. In its own process, as it would hang."""
    printed = run_script(f"""
        import faulthandler
        faulthandler.dump_traceback_later(60, exit=True)
        net = mx.gluon.nn.HybridSequential()
        net.add(mx.gluon.nn.Conv2D(4, 1), mxnet_dropblock.DropBlock(0.1, 3, "always", {options}))
        net.initialize()
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd")

        class Recomputed(mx.autograd.Function):
            def forward(self, x): return net[1](x)
            def backward(self, head): return net[1](head)

        for step in range(30):
            with mx.autograd.record():
                y = Recomputed()(net[0](mx.nd.ones((2, 4, 8, 8))))
            y.backward()
            trainer.step(1)
        mx.nd.waitall()
        print(net[1]._record.progress.masks_drawn() > 30)  # more than forward alone draws
    """)
    assert printed == "True\n"
