"""A change to a net is whole or undone after Ctrl-C, wherever that strikes."""

import inspect
import itertools
import sys

from mxnet_dropblock import (
    DropBlock,
    add_dropblock,
    dropblock_layers,
    remove_dropblock,
    replace_gluoncv_dropblock,
)

import mxnet as mx
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support.helpers import gluoncv_module, in_training
from support.nets import chain

X = mx.nd.ones((2, 4, 12, 12))


class Unit(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.branch = nn.Conv2D(4, 3, 1, 1, activation="sigmoid")

    def hybrid_forward(self, F, x):
        return x + self.branch(x)


def with_a_shortcut():
    return chain(nn.Conv2D(4, 1, activation="relu"), Unit())


def with_a_graph():
    data = mx.sym.var("data")
    return chain(gluon.SymbolBlock(nn.Conv2D(4, 3, activation="relu")(data), data))


def add(net):
    return add_dropblock(net, 0.3, 3, recipe="paper", stages=[1], seed=1)


def parent_that_has_run(net):
    parent = chain(net)
    parent.initialize(mx.init.Constant(0.1))
    parent.hybridize()
    in_training(parent, X)
    return parent


def drops(net):
    return bool((in_training(net, X) != in_training(net, X)).any())


def is_interrupted(change, net, calls_before, only=""):
    """Raises KeyboardInterrupt at one of the calls of the package's functions, or of `only`."""
    calls = itertools.count()

    def trace(frame, *_):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        # Python would ignore an exception in an object or a generator that it is discarding.
        is_heard = code.co_name != "__del__" and not code.co_flags & inspect.CO_GENERATOR
        is_chosen = module.startswith("mxnet_dropblock") and code.co_name.startswith(only)
        if is_heard and is_chosen and next(calls) == calls_before:
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        change(net)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize("make", [with_a_shortcut, with_a_graph])
@pytest.mark.parametrize(
    ("change", "stride", "only"),
    [
        *((add, 29, ""), (remove_dropblock, 7, "")),
        *((change, 1, "assign_attribute") for change in (add, remove_dropblock)),
    ],
)
def test_adding_and_removing(make, change, stride, only):
    for calls in itertools.count(0, stride):
        net = make()
        before = add(net) if change is remove_dropblock else []
        parent = parent_that_has_run(net)
        if not is_interrupted(change, net, calls, only):
            break
        assert set(dropblock_layers(parent)) == set(before) and drops(parent) == bool(before), calls
        change(net)
        assert drops(parent) != bool(before), calls
    assert calls > 2 * stride and drops(parent) != bool(before)


def test_autograds_mode_is_put_back(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(mx.autograd.pause()), "__exit__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add(with_a_shortcut())
    assert not mx.autograd.set_training(False)


def test_replacing_gluoncvs_layers():
    theirs = gluoncv_module("nn.dropblock")
    for calls in itertools.count(0, 3):
        net = chain(nn.Conv2D(4, 1), *(theirs.DropBlock(0, 3, 4, 12, 12) for _ in range(2)))
        parent = parent_that_has_run(net)
        if not is_interrupted(lambda net: replace_gluoncv_dropblock(net, p=0.3), net, calls):
            break
        assert not any(isinstance(each, DropBlock) for each in net) and not drops(parent), calls
    assert calls > 30 and drops(parent)
