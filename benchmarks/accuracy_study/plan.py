"""The rows and the methods that the accuracy study compares.

A *row* is a net with its data and its training settings. A *method* is a way to add DropBlock to
the net, or to leave it out. The *steering* images are held-out images, on which the validation
error for an AdaptiveSchedule is measured.
"""

from __future__ import annotations

import ast
import math
from functools import partial
from typing import Any, Callable, NamedTuple

from . import camvid, nets, untidy

USUAL_METHODS = "nothing", "adaptive", "bare"
WITH_RAMPS = "nothing", "adaptive", "ramp p=0.1", "ramp p=0.2"
BY_PREDICTION = "adaptive by=prediction goal=0.5"
WITH_PREDICTION = "nothing", "adaptive", BY_PREDICTION
# These methods imitate the ways in which real training scripts depart from the README.
AS_SCRIPTS_DO = (
    *("adaptive every=5", "adaptive images=200", BY_PREDICTION),
    *("adaptive forget=70", "adaptive forget=70 reference=1"),
)


class Row(NamedTuple):
    net: str  # a key of NETS
    epochs: int
    images: int  # the greatest number of images to train on
    decay: str  # how the learning rate falls: "step" or "cosine"
    learning_rate: float = 0.1
    weight_decay: float = 5e-4
    data: str = "cifar100"
    batch_size: int = 128
    shape: tuple[int, int] = 32, 32  # the height and width of the images that the net gets
    is_pretrained: bool = False
    steering_images: int = 2000
    predicted_images: int = 500  # the number of training images that by=prediction predicts
    has_mixup: bool = False
    twist: untidy.Twist = untidy.TIDY
    methods: tuple[str, ...] = USUAL_METHODS

    @property
    def segments(self) -> bool:
        """Whether the task is segmentation, in which each pixel has a class."""
        return self.data == "camvid"

    def learning_rate_at(self, epochs_done: float, epochs: int) -> float:
        """Returns the learning rate after `epochs_done` epochs of a run of `epochs`.

        The rate warms up from 0 during the first epoch. Step decay divides it by 5 at 30%, 60% and
        80% of the run.
        """
        if self.decay == "cosine":
            share = (1 + math.cos(math.pi * epochs_done / epochs)) / 2
        else:
            share = 0.2 ** sum(10 * epochs_done > tenths * epochs for tenths in (3, 6, 8))
        return self.learning_rate * min(epochs_done, 1) * share


# Each of these functions takes the number of classes, and returns a net.
NETS: dict[str, Callable[[int], Any]] = {
    **{f"ResNet-{6 * units + 2}": partial(nets.resnet, units=units) for units in (1, 3, 9)},
    "WRN-16-4": partial(nets.resnet, units=2, widening=4),
    "VGG-11": nets.vgg11,
    "pretrained ResNet-18": nets.resnet18,
    "segmenter": nets.Segmenter,
}
_PRETRAINED = {
    "weight_decay": 1e-4,
    "shape": (224, 224),
    "is_pretrained": True,
    "steering_images": 500,
}
_CIFAR10 = {"data": "cifar10"}
_CAMVID = {
    "data": "camvid",
    "batch_size": 8,
    "predicted_images": 100,
    "shape": camvid.SHAPE,
    "methods": (*USUAL_METHODS, "adaptive by=loss", BY_PREDICTION),
}
OVERFIT = {
    "resnet56-40k": Row("ResNet-56", 100, 40_000, "step"),
    "wrn-10k": Row("WRN-16-4", 100, 10_000, "cosine"),
    "resnet20-10k": Row("ResNet-20", 100, 10_000, "cosine", methods=USUAL_METHODS + AS_SCRIPTS_DO),
    "vgg11-10k": Row("VGG-11", 100, 10_000, "cosine", 0.05),
    "pretrained-1k": Row("pretrained ResNet-18", 100, 1_000, "cosine", 0.05, **_PRETRAINED),
}
UNDERFIT = {
    "wrn-40k": Row("WRN-16-4", 25, 40_000, "step"),
    "resnet8-40k": Row("ResNet-8", 100, 40_000, "cosine"),
    "resnet20-40k": Row("ResNet-20", 36, 40_000, "step"),
    "pretrained-5k": Row("pretrained ResNet-18", 15, 5_000, "step", 0.05, **_PRETRAINED),
}
OTHER_DATA = {
    "resnet20-cifar10": Row("ResNet-20", 100, 40_000, "cosine", **_CIFAR10),
    "camvid-367": Row("segmenter", 100, 367, "cosine", 0.05, **_CAMVID),
    "camvid-48": Row("segmenter", 500, 48, "cosine", 0.05, **_CAMVID),
}


def _untidy(net: str, epochs: int, images: int, **fields: Any) -> Row:
    return Row(net, epochs, images, "cosine", **{"methods": ("nothing", "adaptive"), **fields})


# In each pair of rows, the first net underfits and the second overfits.
IMBALANCED = {
    "resnet8-imbalanced": _untidy(
        "ResNet-8", 100, 40_000, twist=untidy.IMBALANCED, methods=WITH_PREDICTION, **_CIFAR10
    ),
    "resnet20-imbalanced": _untidy("ResNet-20", 100, 40_000, twist=untidy.IMBALANCED, **_CIFAR10),
}
OTHER_CAMERA = {
    "resnet8-camera": _untidy("ResNet-8", 30, 40_000, twist=untidy.OTHER_CAMERA, **_CIFAR10),
    "resnet20-camera": _untidy("ResNet-20", 150, 5_000, twist=untidy.OTHER_CAMERA, **_CIFAR10),
}
OTHER_GROUPS = {
    "resnet8-groups": _untidy("ResNet-8", 40, 30_000, twist=untidy.OTHER_GROUPS),
    "resnet20-groups": _untidy("ResNet-20", 100, 10_000, twist=untidy.OTHER_GROUPS),
}
WRONG_LABELS = {
    "resnet8-wrong-labels": _untidy("ResNet-8", 30, 40_000, twist=untidy.MISLABELLED, **_CIFAR10),
    "resnet20-wrong-labels": _untidy(
        "ResNet-20", 100, 10_000, twist=untidy.MISLABELLED, methods=WITH_RAMPS, **_CIFAR10
    ),
}
MIXUP = {
    "resnet20-mixup": _untidy("ResNet-20", 100, 10_000, has_mixup=True, methods=WITH_PREDICTION),
    "wrn-mixup": _untidy("WRN-16-4", 100, 10_000, has_mixup=True, methods=WITH_PREDICTION),
}
GROUPS = {
    "the net overfits": OVERFIT,
    "the net underfits": UNDERFIT,
    "other data": OTHER_DATA,
    "imbalanced classes, balanced validation": IMBALANCED,
    "validation from another camera": OTHER_CAMERA,
    "validation from other groups": OTHER_GROUPS,
    "three in ten labels random": WRONG_LABELS,
    "mixup": MIXUP,
}
ROWS = {name: row for group in GROUPS.values() for name, row in group.items()}
# This row trains on 2,000 more images than resnet20-10k, which is the size of the steering split.
# It shows how much accuracy is lost by holding that many images out of training.
ROWS["resnet20-12k"] = ROWS["resnet20-10k"]._replace(images=12_000, methods=("nothing",))

METHODS = {
    "nothing": "no layers",
    "adaptive": "add_dropblock(net, schedule=AdaptiveSchedule())",
    "bare": "add_dropblock(net)",
    "ramp": "add_dropblock(net, ramp=the run's steps)",
}


class Method(NamedTuple):
    name: str
    layer: dict[str, Any]  # keywords of add_dropblock
    schedule: dict[str, Any]  # keywords of AdaptiveSchedule
    # This field says what the schedule is given. With "error" or "loss", it gets that measure from
    # the training loop and from the steering images. With "prediction" it gets errors, and the
    # training error comes from a separate prediction on some training images.
    by: str = "error"
    every: int = 1  # the number of epochs from one update of the schedule to the next
    images: int | None = None  # the number of steering images to use, or None for all of them
    # After this epoch a new schedule replaces the old one. That imitates a script which resumes
    # from its weights alone, and so loses the schedule's state.
    forget: int | None = None


def parse_method(text: str) -> Method:
    """Parses a method's name and the keywords that follow the name.

    Two examples are "adaptive goal=0.8 every=5" and "ramp p=0.05 axes=2,3".
    """
    name, *words = text.split() or [""]
    if name not in METHODS:
        raise ValueError(f"--methods must begin with one of {', '.join(METHODS)}, got {text!r}")
    keywords = {}
    for word in words:
        key, _, value = word.partition("=")
        if not value or name == "nothing":
            raise ValueError(
                f"--methods takes KEY=VALUE after any method's name except 'nothing', got {text!r}"
            )
        try:
            keywords[key] = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            keywords[key] = value

    def take(*keys: str) -> dict[str, Any]:
        return {key: keywords.pop(key) for key in keys if key in keywords and name == "adaptive"}

    schedule, loop = take("goal", "gain", "reference"), take("every", "images", "forget")
    if not all(isinstance(each, int) and each > 0 for each in loop.values()):
        raise ValueError(f"--methods needs whole numbers from 1 up for {list(loop)}, got {text!r}")
    measure = take("by")
    if measure.get("by", "loss") not in ("error", "loss", "prediction"):
        raise ValueError(f"--methods takes by=error, by=loss or by=prediction, got {text!r}")
    return Method(name, keywords, schedule, **measure, **loop)
