"""`edges`, `block_fraction` and `count` in the operators. test_format.py has their exact masks."""

import json
import re

from mxnet_dropblock import DropBlockStates, gen_mask, unpack_mask

import mxnet as mx
import numpy as np
import pytest

from support import reference
from support.helpers import GOLDEN, drop, gluoncv_module, in_training

SHAPE = (2, 3, 9, 10)
PLANES = 40_000


def frequencies(plane, **options):
    return (drop((PLANES // 200, 200, *plane), **options) == 0).mean((0, 1))


def assert_frequencies_near(actual, expected, samples=PLANES):
    """Within five standard errors."""
    assert (abs(actual - expected) <= 5 * np.sqrt(expected * (1 - expected) / samples)).all()


@pytest.mark.parametrize(
    ("plane", "block", "p"),
    [((14, 14), 7, 0.1), ((7, 7), 7, 0.1), ((30,), 4, 0.6), ((4, 5, 6), (2, 5, 3), 0.3)],
)
def test_uniform_edges_give_every_cell_the_rate(ctx, plane, block, p):
    assert_frequencies_near(frequencies(plane, p=p, block_size=block, edges="uniform"), p)


@pytest.mark.parametrize(("size", "block"), [(14, 7), (7, 7), (8, 4)])
def test_centered_edges_are_calibrated(ctx, size, block):
    dropped = frequencies((size, size), p=0.1, block_size=block, edges="centered")
    assert_frequencies_near(dropped.mean(), 0.1)
    chance = reference.start_chance(0.1, (size, size), (block, block), edges="centered")
    blocks = reference.cover(np.ones((size, size)), (block, block), "centered")
    assert_frequencies_near(dropped, 1 - (1 - chance) ** blocks)


@pytest.mark.parametrize(("plane", "block", "p"), [((14, 14), 7, 0.1), ((9, 12), 3, 0.3)])
def test_centered_edges_without_calibration_fall_as_gluoncvs(plane, block, p):
    peer = gluoncv_module("nn.dropblock").DropBlock(p, block, PLANES, *plane)
    mx.random.seed(0)
    theirs = (in_training(peer, mx.nd.ones((1, PLANES, *plane))) == 0).mean((0, 1))
    ours = frequencies(plane, p=p, block_size=block, edges="centered", calibrate=False)
    assert_frequencies_near(ours, theirs, PLANES / 2)  # both are samples


@pytest.mark.parametrize("index", range(4))
def test_blocks_fall_as_pytorchs_peers_did(ctx, index):
    """The file counts the zeros in each cell, from running the peer on planes of ones."""
    peer = json.loads((GOLDEN / "peer-frequencies.json").read_text())[index]
    theirs = np.array(peer["times_dropped"]) / peer["planes"]
    edges = "centered" if "timm" in peer["peer"] else "inside"
    options = dict(p=peer["p"], block_size=peer["block_size"], edges=edges, calibrate=False)
    assert_frequencies_near(frequencies(theirs.shape, **options), theirs, PLANES / 2)


@pytest.mark.parametrize("edges", ["inside", "centered", "uniform"])
def test_counted_blocks_fall_independently_and_uniformly(ctx, edges):
    plane, block = (9, 12), (4, 3)
    positions = np.ones(reference.positions_of(plane, block, edges))
    expected = 1 - (1 - reference.cover(positions, block, edges) / positions.size) ** 3
    assert_frequencies_near(frequencies(plane, count=3, block_size=block, edges=edges), expected)


def test_every_plane_gets_its_block(ctx):
    assert ((drop((50, 51, 14, 14), count=1, block_size=5) == 0).sum((2, 3)) == 25).all()


@pytest.mark.parametrize(
    ("fraction", "size", "cells"),
    [(0.3, 24, 7), (0.5, 7, 4), (0.29, 50, 15), (0.01, 9, 1), (1, 9, 9), (np.float32(0.35), 10, 4)],
)
def test_a_fraction_is_rounded_half_up(fraction, size, cells):
    assert (drop((1, 1, size), count=1, block_fraction=fraction) == 0).sum() == cells


def test_the_python_functions_take_the_kinds(ctx):
    options = dict(count=2, block_fraction=(0.3, 0.5), edges="centered")
    mask = unpack_mask(gen_mask(SHAPE, seed=3, **options), SHAPE)
    np.testing.assert_array_equal(mask.asnumpy(), reference.mask(SHAPE, 3, **options))
    states, x = DropBlockStates(3), mx.nd.ones(SHAPE)
    assert states.forward(x, count=0)[1].min() == 1  # and no mask is used up
    for call in range(2):
        expected = reference.mask(SHAPE, reference.sequence_key(3, call), **options)
        np.testing.assert_array_equal(states.forward(x, **options)[1].asnumpy() != 0, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"edges": "outside"},
        *({"block_fraction": each} for each in (0, 1.5, -0.2, (), (0.5, 0), (0.5,) * 3, "half")),
        *({"count": each} for each in (-1, 1.5, 65536, True)),
        {"p": 0.1, "count": 2},
        {"keep_prob": 0.9, "count": 2},
        {"normalize": "expected", "count": 2},
        {"block_size": 3, "block_fraction": 0.5},
    ],
    ids=str,
)
def test_refusals_name_each_argument_and_value(options):
    x = mx.nd.ones(SHAPE)
    for call in (mx.nd.GPUDropblock, DropBlockStates(1).forward):
        with pytest.raises((mx.MXNetError, ValueError)) as error:
            call(x, **options)
        for name, value in options.items():
            assert re.search(f"{name}.*{re.escape(str(value))}", str(error.value))


def test_a_count_excludes_a_rate_input():
    with pytest.raises(mx.MXNetError, match=r"use_rate=True .* count=2"):
        mx.sym.GPUDropblock(mx.sym.var("x"), use_rate=True, count=2)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"count": 65535}, (512, 512, 1)),
        ({"edges": "uniform", "block_size": 999}, (1, 999, 999, 999)),
    ],
)
def test_too_many_blocks_or_positions_are_refused(options, shape):
    with pytest.raises(mx.MXNetError, match=r"(count=65535|edges='uniform').*2\*\*31"):
        mx.sym.GPUDropblock(mx.sym.var("x"), **options).infer_shape(x=shape)
