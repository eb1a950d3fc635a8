"""The nets that check.py goes through, and their inputs."""

from __future__ import annotations

import re
from typing import Any

import mxnet_dropblock  # noqa: F401

import gluoncv
import mxnet as mx
from gluoncv2 import model_provider
from mxnet import gluon

MXNET = """
    alexnet densenet121 densenet161 densenet169 densenet201 inceptionv3 mobilenet0.25 mobilenet0.5
    mobilenet0.75 mobilenet1.0 mobilenetv2_0.25 mobilenetv2_0.5 mobilenetv2_0.75 mobilenetv2_1.0
    resnet18_v1 resnet34_v1 resnet50_v1 resnet101_v1 resnet152_v1 resnet18_v2 resnet34_v2
    resnet50_v2 resnet101_v2 resnet152_v2 squeezenet1.0 squeezenet1.1 vgg11 vgg11_bn vgg13 vgg13_bn
    vgg16 vgg16_bn vgg19 vgg19_bn
"""
# This list has one net of each architecture. GluonCV's other nets differ from these in depth, width
# or the number of classes.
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
# A net's input has the shape of the first pattern that is found in the net's name. Each shape is as
# small as its nets allow.
INPUTS = {
    "cifar": (3, 32, 32),
    "c3d": (3, 16, 112, 112),
    "p3d": (3, 16, 64, 64),
    "r2plus1d": (3, 16, 16, 16),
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
# Each module of gluoncv2 defines a *family* of nets. Only the first net of a family is checked,
# unless this table names another net.
INSTEAD = {"pyramidnet_cifar": "pyramidnet110_a48_cifar10"}
# These families are not checked. The families on the first line are for speech. Of the three on the
# second line, in gluoncv2 0.0.64, two fail to build and one cannot run more than once.
LEFT_OUT = (
    "jasper.*|quartznet|visemenet|voca|nvpattexp"
    "|alphapose_coco|simpleposemobile_coco|isqrtcovresnet"
)


def names_by_zoo() -> dict[str, list[str]]:
    families: dict[str, str] = {}
    for name, make in model_provider._models.items():
        families.setdefault(make.__module__.rpartition(".")[2], name)
    chosen = [
        INSTEAD.get(key, name) for key, name in families.items() if not re.fullmatch(LEFT_OUT, key)
    ]
    return {"MXNet": MXNET.split(), "GluonCV": GLUONCV.split(), "gluoncv2": sorted(chosen)}


def input_shape(zoo: str, name: str, net: Any) -> tuple[int, ...]:
    if zoo == "gluoncv2":
        return (1 if "superpoint" in name else 3, *getattr(net, "in_size", (224, 224)))
    return next(shape for pattern, shape in INPUTS.items() if re.search(pattern, name))


def build(zoo: str, name: str) -> Any:
    if zoo == "MXNet":
        return gluon.model_zoo.vision.get_model(name)
    if zoo == "gluoncv2":
        return model_provider.get_model(name)
    has_base = re.search("ssd|yolo|rcnn|center_net|fcn|deeplab|pose|kinetics", name)
    options = {"pretrained_base": False} if has_base else {}
    if re.search("fcn|deeplab|fastscnn", name):
        options["crop_size"] = 256
    return gluoncv.model_zoo.get_model(name, **options)


def labels_for(name: str, x: Any) -> list[Any]:
    """Returns the inputs that a net takes after the image in training. Most nets take none."""
    box = mx.nd.array([[[8, 8, 56, 56]]])
    if "rcnn" in name:
        return [box, mx.nd.ones((1, 1, 1))]
    anchors = sum(3 * (x.shape[2] // stride) ** 2 for stride in (8, 16, 32))
    targets = [mx.nd.zeros((1, anchors, size)) for size in (1, 2, 2, 2, 20)]
    return [box, *targets] if "yolo" in name else []
