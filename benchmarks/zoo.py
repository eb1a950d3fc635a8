"""Put DropBlock into the nets of MXNet's and GluonCV's model zoos, check each, and write zoo.md.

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
from mxnet_dropblock._graph import fusing
from mxnet_dropblock._graph.graph import Graph

import gluoncv
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tqdm import tqdm

MXNET = """
    alexnet densenet121 densenet161 densenet169 densenet201 inceptionv3 mobilenet0.25 mobilenet0.5
    mobilenet0.75 mobilenet1.0 mobilenetv2_0.25 mobilenetv2_0.5 mobilenetv2_0.75 mobilenetv2_1.0
    resnet18_v1 resnet34_v1 resnet50_v1 resnet101_v1 resnet152_v1 resnet18_v2 resnet34_v2
    resnet50_v2 resnet101_v2 resnet152_v2 squeezenet1.0 squeezenet1.1 vgg11 vgg11_bn vgg13 vgg13_bn
    vgg16 vgg16_bn vgg19 vgg19_bn
"""
# One of each architecture. The others differ in depth, width or classes.
GLUONCV = """
    resnet18_v1b resnet50_v1d se_resnet18_v1 se_resnet50_v2 cifar_resnet20_v1 cifar_resnet20_v2
    cifar_wideresnet16_10 cifar_resnext29_32x4d resnext50_32x4d se_resnext50_32x4d senet_154
    resnest14 resnest50 hrnet_w18_small_v1_c hrnet_w18_c darknet53 dla34 googlenet xception
    mobilenetv3_small shufflenet_v1 shufflenet_v2 nasnet_4_1056 residualattentionnet56
    c3d_kinetics400 p3d_resnet50_kinetics400 r2plus1d_resnet18_kinetics400
    i3d_resnet50_v1_kinetics400 i3d_nl5_resnet50_v1_kinetics400 i3d_inceptionv1_kinetics400
    slowfast_4x16_resnet50_kinetics400
    ssd_300_vgg16_atrous_voc ssd_512_resnet18_v1_voc ssd_512_resnet50_v1_voc
    ssd_300_mobilenet0.25_voc ssd_300_resnet34_v1b_voc yolo3_darknet53_voc yolo3_mobilenet0.25_voc
    faster_rcnn_resnet50_v1b_voc faster_rcnn_fpn_resnet50_v1b_coco mask_rcnn_resnet18_v1b_coco
    mask_rcnn_fpn_resnet18_v1b_coco center_net_resnet18_v1b_voc
    fcn_resnet50_voc deeplab_resnet50_ade fastscnn_citys hrnet_w18_small_v1_s
    simple_pose_resnet18_v1b
"""
# The first pattern that a net's name holds gives its input, as small as the net allows.
INPUTS = {
    "cifar": (3, 32, 32),
    "c3d": (3, 16, 112, 112),
    "p3d|r2plus1d": (3, 16, 64, 64),
    "i3d_inception": (3, 16, 224, 224),
    "i3d": (3, 8, 64, 64),
    "slowfast": (3, 36, 64, 64),
    "inceptionv3|xception": (3, 299, 299),
    "ssd": (3, 300, 300),
    "fcn|deeplab|fastscnn|rcnn": (3, 256, 256),
    "alexnet|densenet|squeezenet|resnest50|googlenet|nasnet|attention|shufflenet|dla": (
        3,
        224,
        224,
    ),
    "": (3, 64, 64),
}
INTRODUCTION = """# Nets that have been tried

Each got `add_dropblock(net, recipe="paper")`, and random weights. `make zoo` writes this
page. It checks for each net on the CPU, both eagerly and hybridized, that

- it predicts as it did before, or for an R-CNN with a feature pyramid, gives the same pyramid;
- parameters and a Trainer's states load from the plain net, and back into it;
- in training, every layer draws a mask on a map of more than one cell, and gradients are finite.

*Fused* counts the layers that run [in one pass](../fusing.md) with a ReLU or an addition.
Most others follow another activation, or lead into a squeeze-and-excitation. *First* and *last* are
places as `after=` takes them.

The video nets run with `MXNET_MKLDNN_ENABLED=0`, as MXNet cannot otherwise train them on a CPU,
with or without DropBlock.
"""


class Row(NamedTuple):
    layers: int
    fused: int
    first: str
    last: str


def build(zoo: str, name: str) -> Any:
    if zoo == "MXNet":
        return gluon.model_zoo.vision.get_model(name)
    has_base = re.search("ssd|yolo|rcnn|center_net|fcn|deeplab|pose|kinetics", name)
    options = {"pretrained_base": False} if has_base else {}
    if re.search("fcn|deeplab|fastscnn", name):
        options["crop_size"] = 256
    return gluoncv.model_zoo.get_model(name, **options)


def labels_for(name: str, x: Any) -> list[Any]:
    """What a detector takes beside the image, in training."""
    box = mx.nd.array([[[8, 8, 56, 56]]])
    if "rcnn" in name:
        return [box, mx.nd.ones((1, 1, 1))]
    anchors = sum(3 * (x.shape[2] // stride) ** 2 for stride in (8, 16, 32))
    targets = [mx.nd.zeros((1, anchors, size)) for size in (1, 2, 2, 2, 20)]
    return [box, *targets] if "yolo" in name else []


def arrays_in(output: Any) -> list[Any]:
    if isinstance(output, (list, tuple)):
        return [array for each in output for array in arrays_in(each)]
    return [output]


def predict(net: Any, x: Any, hybridize: bool) -> list[np.ndarray]:
    net.hybridize(hybridize)  # anew, as a detector's graph differs in training
    # On the CPU, such a detector's boxes differ from call to call, also without DropBlock.
    has_pyramid = isinstance(net, gluoncv.model_zoo.FasterRCNN) and net.num_stages > 1
    return [each.asnumpy() for each in arrays_in((net.features if has_pyramid else net)(x))]


def train(net: Any, inputs: list[Any], hybridize: bool, load: Callable[[Any], object]) -> Any:
    """Takes a step that changes no weight, and returns the Trainer."""
    net.hybridize(hybridize)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0, "momentum": 0.9})
    load(trainer)
    with autograd.record():
        outputs = arrays_in(net(*inputs))[:2]  # a detector's targets follow its predictions
        loss = sum(each.mean() for each in outputs)
    loss.backward()
    learned = [each for each in net.collect_params().values() if each.grad_req != "null"]
    assert all(np.isfinite(each.grad().asnumpy()).all() for each in learned), "a gradient is NaN"
    trainer.step(1, ignore_stale_grad=True)
    return trainer


def count_masks(layers: list[Any]) -> np.ndarray:
    return np.array([sum(layer._record.progress.calls.values()) for layer in layers])


def count_fused(net: Any) -> int:
    nodes = Graph.of(fusing.to_run(net._cached_graph[1])).nodes()
    sides = ("lhs.__record__", "rhs.__record__")
    return len({node.attrs[side] for node in nodes for side in sides if side in node.attrs})


def examine(zoo: str, name: str, folder: str) -> Row:
    """Raises if a check fails."""
    shape = next(shape for pattern, shape in INPUTS.items() if re.search(pattern, name))
    mx.random.seed(0)
    net, x = build(zoo, name), mx.nd.random.normal(shape=(1, *shape))
    inputs, weights, states = [x, *labels_for(name, x)], f"{folder}/params", f"{folder}/states"
    # Xavier would be applied to the BatchNorm vectors in a detector's SymbolBlock too, and fail.
    if "rcnn" in name:  # fewer regions, which saves minutes
        net.rpn._test_post_nms = net._rpn_test_post_nms = 16
        net._rcnn_max_dets = 8
    net.initialize(mx.init.Uniform(0.05) if re.search("ssd|fpn", name) else mx.init.Xavier())
    train(net, inputs, False, lambda _: None)  # an R-CNN makes some of its blocks only now
    train(net, inputs, False, lambda _: None).save_states(states)
    net.save_parameters(weights)
    expected = {hybridize: predict(net, x, hybridize) for hybridize in (False, True)}

    marked = [row.split()[0] for row in dropblock_places(net).splitlines() if "* stage" in row]
    layers = add_dropblock(net, recipe="paper")
    assert len(marked) == len(layers), f"{len(marked)} places are marked, for {len(layers)} layers"
    for hybridize in (False, True):
        net.load_parameters(weights)
        for actual, before in zip(predict(net, x, hybridize), expected[hybridize]):
            np.testing.assert_allclose(actual, before, 1e-3, 1e-4 * np.abs(before).max())
        masks = count_masks(layers)
        trainer = train(net, inputs, hybridize, lambda trainer: trainer.load_states(states))
        assert (count_masks(layers) > masks).all(), "a layer drew no mask"
    assert all(max(layer._record.last_shape()[2:]) > 1 for layer in layers), "a map is 1x1"
    row = Row(len(layers), count_fused(net), marked[0], marked[-1])

    net.save_parameters(weights)
    trainer.save_states(states)
    assert set(remove_dropblock(net)) == set(layers), "a layer stayed"
    net.load_parameters(weights)
    train(net, inputs, False, lambda trainer: trainer.load_states(states))
    return row


def cells_for(zoo: str, name: str) -> str:
    warnings.simplefilter("ignore")  # the zoos' nets have many of their own
    try:
        with tempfile.TemporaryDirectory() as folder, mx.name.NameManager():
            row = examine(zoo, name, folder)
    except Exception as error:
        return f"fails: {' '.join(repr(error).split())[:200]} | | |"
    return f"{row.layers} | {row.fused} | `{row.first}` | `{row.last}`"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the nets' names")
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "docs/results/zoo.md"
    )
    args = parser.parse_args()
    lines = [INTRODUCTION]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("MXNET_MKLDNN_ENABLED", "0")) as without_onednn:
        zoos = {"MXNet": MXNET.split(), "GluonCV": GLUONCV.split()}
        chosen = {zoo: [n for n in names if re.search(args.only, n)] for zoo, names in zoos.items()}
        videos = {
            name: without_onednn.submit(cells_for, "GluonCV", name)
            for name in chosen["GluonCV"]
            if "kinetics" in name
        }
        rows = {
            (zoo, name): cells_for(zoo, name)
            for zoo, names in chosen.items()
            for name in tqdm([name for name in names if name not in videos], zoo)
        }
        rows.update({("GluonCV", name): videos[name].result() for name in tqdm(videos, "videos")})
    for zoo, names in chosen.items():
        lines += [f"## {zoo}\n", "| net | layers | fused | first | last |", "| --- " * 5 + "|"]
        lines += [*(f"| {name} | {rows[zoo, name]} |" for name in names), ""]
    args.output.write_text("\n".join(lines), encoding="utf-8")
    failures = sum("| fails: " in line for line in lines)
    sys.exit(f"{failures} nets failed" if failures else 0)


if __name__ == "__main__":
    main()
