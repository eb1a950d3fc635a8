"""Put DropBlock into the nets of three model zoos, check each net, and write zoo.md.

A net that fails a check is listed with the cause, and the exit status is then 1.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, NamedTuple

from mxnet_dropblock import add_dropblock, dropblock_places, remove_dropblock
from mxnet_dropblock._analysis.coverage import Coverage, leading_to
from mxnet_dropblock._analysis.maps import downstream, upstream
from mxnet_dropblock._analysis.units import convolutions_in
from mxnet_dropblock._gluon.layer import record_of
from mxnet_dropblock._graph.graph import Graph
from mxnet_dropblock._networks import recipe_places
from mxnet_dropblock._networks.surveying import Survey
from mxnet_dropblock._passes import fusing

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tqdm import tqdm

from zoo_nets import build, input_shape, labels_for, names_by_zoo

INTRODUCTION = """# Nets that have been tried

Each got `add_dropblock(net, recipe="paper")`, and random weights. `make zoo` writes this
page. It checks for each net on the CPU, both eagerly and hybridized, that

- it predicts as it did before;
- parameters and a Trainer's states load from the plain net, and back into it;
- in training, every layer draws a mask on a map of more than one cell, and gradients are finite.

[gluoncv2](https://github.com/osmr/imgclsmob) gives one net for each of its families of nets for
images. Those get a lighter check, eagerly: they predict as before, and with `mode='always'` every
layer draws a mask on a map of more than one cell.

*Covered* is the share of convolutions that lie in a unit with layers, or have a layer behind their
activation. It counts the convolutions of the last two stages, and any others that lie between two
layers. Where it is under 100% with no warning, the rest mostly lie
[between units](../places.md#the-default-places), or on the finer levels of a stack of hourglasses.

*Fused* counts the layers that run [in one pass](../fusing.md) with an activation or an addition.
Most others follow a swish, or lead into a squeeze-and-excitation. *First* and *last* are places as
`after=` takes them.

Two of MXNet's own faults on the CPU are avoided. The video nets and NASNet run with
`MXNET_MKLDNN_ENABLED=0`, as they cannot otherwise be trained on every CPU. An R-CNN with a feature
pyramid uses `ROIPooling`, as `ROIAlign` leaves the output for another level's regions unwritten.
"""


class Row(NamedTuple):
    """One net's row in zoo.md. INTRODUCTION explains the columns."""

    layers: int
    covered: float
    is_warned: bool
    fused: int | None
    first: str
    last: str


def arrays_in(output: Any) -> list[Any]:
    if isinstance(output, (list, tuple)):
        return [array for each in output for array in arrays_in(each)]
    return [output]


def predict(net: Any, x: Any, hybridize: bool) -> list[np.ndarray]:
    # Hybridizing again clears the cached graph, since a detector has another graph in training.
    net.hybridize(hybridize)
    return [each.asnumpy() for each in arrays_in(net(x))]


def train(net: Any, inputs: list[Any], hybridize: bool, load: Callable[[Any], object]) -> Any:
    """Takes a training step at a learning rate of 0, and returns the Trainer.

    `load` is called with the new Trainer before the step, and may load states into that Trainer.
    """
    net.hybridize(hybridize)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0, "momentum": 0.9})
    load(trainer)
    with autograd.record():
        # A detector returns targets after its predictions, so only the first two outputs are used.
        outputs = arrays_in(net(*inputs))[:2]
        loss = sum(each.mean() for each in outputs)
    loss.backward()
    learned = [each for each in net.collect_params().values() if each.grad_req != "null"]
    assert all(np.isfinite(each.grad().asnumpy()).all() for each in learned), "a gradient is NaN"
    trainer.step(1, ignore_stale_grad=True)
    return trainer


def count_masks(layers: list[Any]) -> np.ndarray:
    return np.array([record_of(layer).progress.masks_drawn() for layer in layers])


def count_fused(net: Any) -> int:
    nodes = Graph.of(fusing.to_run(net._cached_graph[1])).nodes()
    sides = ("lhs.__record__", "rhs.__record__")
    return len({node.attrs[side] for node in nodes for side in sides if side in node.attrs})


def share_covered(net: Any) -> float:
    """Returns the share of the net's convolutions that are *covered*, as INTRODUCTION defines."""
    survey = Survey(net)
    stages = recipe_places.stages_of(survey)
    coverage, numbers = Coverage(survey.anatomy, stages), range(1, len(stages) + 1)[-2:]
    places = [
        place
        for group in recipe_places.backbone_places(survey, None, True).values()
        for place in group
    ]
    unreached = {place.node for place in places if not place.can_be_reached}
    members = [node for stage in stages[-2:] for node in stage if node not in unreached]
    convolutions = {node for number in numbers for node in coverage.convolutions_in(number)}
    # The convolutions between two layers count too. If the analysis wrongly left some of them out
    # of a stage, the share then shows the mistake.
    maps = survey.anatomy.maps
    between = downstream(members, maps) & upstream(members, maps)
    convolutions.update(convolutions_in(list(between), maps))
    return len(convolutions & leading_to(survey.anatomy, members)) / len(convolutions)


def add(net: Any) -> tuple[list[Any], Row]:
    """Adds the paper's layers, and returns them with the net's row. `fused` is left at 0."""
    table = dropblock_places(net, recipe="paper")
    marked = [row.split()[0] for row in table.splitlines() if "* stage" in row]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        covered = share_covered(net)
        layers = add_dropblock(net, recipe="paper")
    is_warned = any("get no DropBlock" in str(each.message) for each in caught)
    assert is_warned or len(marked) == len(layers), f"{len(marked)} marks, {len(layers)} layers"
    return layers, Row(len(layers), covered, is_warned, 0, marked[0], marked[-1])


def check_masks(layers: list[Any], before: Any) -> None:
    assert (count_masks(layers) > before).all(), "a layer drew no mask"
    assert all(max(record_of(layer).last_shape()[2:]) > 1 for layer in layers), "a map is 1x1"


def check_predictions(actual: list[np.ndarray], expected: list[np.ndarray]) -> None:
    for now, before in zip(actual, expected):
        np.testing.assert_allclose(now, before, 1e-3, 1e-4 * np.abs(before).max())


def examine_lightly(net: Any, x: Any) -> Row:
    """Checks a net of gluoncv2 and returns its row, or raises an error if a check fails.

    The checks are all eager, because some of gluoncv2's nets cannot be hybridized.
    """
    # If the package refuses the net, this raises before any time is spent on running the net.
    recipe_places.backbone_places(Survey(net), None, True)
    net.initialize(mx.init.Uniform(0.05))
    expected = predict(net, x, False)
    layers, row = add(net)
    check_predictions(predict(net, x, False), expected)
    # MXNet itself crashes when it trains one of gluoncv2's nets, so the layers drop in prediction.
    for layer in layers:
        layer.mode = "always"
    predict(net, x, False)
    check_masks(layers, 0)
    return row._replace(fused=None)


def examine(name: str, net: Any, x: Any, folder: str) -> Row:
    """Checks a net of MXNet or GluonCV and returns its row, or raises an error if a check fails."""
    inputs, weights, states = [x, *labels_for(name, x)], f"{folder}/params", f"{folder}/states"
    if "rcnn" in name:  # Keeping fewer regions saves minutes.
        net.rpn._test_post_nms = net._rpn_test_post_nms = 16
        net._rcnn_max_dets = 8
    if "rcnn_fpn" in name:  # This avoids a fault in ROIAlign, which INTRODUCTION describes.
        net._roi_mode = "pool"
    # In a detector's SymbolBlock, Xavier would be applied to BatchNorm's vectors too, and fail.
    net.initialize(mx.init.Uniform(0.05) if re.search("ssd|fpn", name) else mx.init.Xavier())
    # An R-CNN makes some of its blocks during its first training call, so the states that are saved
    # come from a second call.
    train(net, inputs, False, lambda _: None)
    train(net, inputs, False, lambda _: None).save_states(states)
    net.save_parameters(weights)
    expected = {hybridize: predict(net, x, hybridize) for hybridize in (False, True)}

    layers, row = add(net)
    for hybridize in (False, True):
        net.load_parameters(weights)
        check_predictions(predict(net, x, hybridize), expected[hybridize])
        masks = count_masks(layers)
        trainer = train(net, inputs, hybridize, lambda trainer: trainer.load_states(states))
        check_masks(layers, masks)
    row = row._replace(fused=count_fused(net))

    net.save_parameters(weights)
    trainer.save_states(states)
    assert set(remove_dropblock(net)) == set(layers), "a layer stayed"
    net.load_parameters(weights)
    train(net, inputs, False, lambda trainer: trainer.load_states(states))
    return row


def cells_for(zoo: str, name: str) -> str:
    """Builds and checks a net, and returns the Markdown cells that follow its name in zoo.md."""
    warnings.simplefilter("ignore")  # The zoos' nets give many warnings of their own.
    try:
        with tempfile.TemporaryDirectory() as folder, mx.name.NameManager():
            mx.random.seed(0)
            net = build(zoo, name)
            x = mx.nd.random.normal(shape=(1, *input_shape(zoo, name, net)))
            row = examine_lightly(net, x) if zoo == "gluoncv2" else examine(name, net, x, folder)
    except Exception as error:
        if "does not run on symbols" in str(error):
            return "refused, as it does not run on symbols | | | |"
        return f"fails: {' '.join(repr(error).split())[:200]} | | | |"
    covered = f"{row.covered:.0%}" + (", with a warning" if row.is_warned else "")
    fused = "" if row.fused is None else row.fused
    return f"{row.layers} | {covered} | {fused} | `{row.first}` | `{row.last}`"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="check only the nets whose names match this regular expression"
    )
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[2] / "docs/results/zoo.md"
    )
    args = parser.parse_args()
    lines = [INTRODUCTION]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("MXNET_MKLDNN_ENABLED", "0")) as without_onednn:
        zoos = names_by_zoo()
        chosen = {zoo: [n for n in names if re.search(args.only, n)] for zoo, names in zoos.items()}
        apart = {
            ("GluonCV", name): without_onednn.submit(cells_for, "GluonCV", name)
            for name in chosen["GluonCV"]
            if re.search("kinetics|nasnet", name)
        }
        rows = {
            (zoo, name): cells_for(zoo, name)
            for zoo, names in chosen.items()
            for name in tqdm(
                [name for name in names if (zoo, name) not in apart], zoo, disable=None
            )
        }
        rows.update(
            {key: apart[key].result() for key in tqdm(apart, "without oneDNN", disable=None)}
        )
    for zoo, names in chosen.items():
        lines += [
            f"## {zoo}\n",
            "| net | layers | covered | fused | first | last |",
            "| --- " * 6 + "|",
        ]
        lines += [*(f"| {name} | {rows[zoo, name]} |" for name in names), ""]
    args.output.write_text("\n".join(lines), encoding="utf-8")
    failures = sum("| fails: " in line for line in lines)
    sys.exit(f"{failures} nets failed" if failures else 0)


if __name__ == "__main__":
    main()
