"""What the accuracy study compares: its rows, which are nets and runs, and its methods."""

from __future__ import annotations

import ast
import math
from functools import partial
from typing import Any, Callable, NamedTuple

from . import camvid, nets

USUAL_METHODS = "nothing", "adaptive", "bare"
AS_SCRIPTS_DO = "adaptive every=5", "adaptive forget=70", "adaptive images=200"


class Row(NamedTuple):
    net: Callable[[int], Any]  # given the number of classes
    epochs: int
    images: int  # to train on
    decay: str  # of the learning rate: "step" or "cosine"
    learning_rate: float = 0.1
    weight_decay: float = 5e-4
    data: str = "cifar100"
    batch_size: int = 128
    shape: tuple[int, int] = 32, 32  # of the images that the net gets
    is_pretrained: bool = False
    steering_images: int = 2000
    has_mixup: bool = False
    methods: tuple[str, ...] = USUAL_METHODS

    @property
    def segments(self) -> bool:
        """Whether each pixel has a class."""
        return self.data == "camvid"

    def learning_rate_at(self, epochs_done: float, epochs: int) -> float:
        """After an epoch of warm-up. A step is to a fifth, at 30, 60 and 80% of the run."""
        if self.decay == "cosine":
            share = (1 + math.cos(math.pi * epochs_done / epochs)) / 2
        else:
            share = 0.2 ** sum(10 * epochs_done > tenths * epochs for tenths in (3, 6, 8))
        return self.learning_rate * min(epochs_done, 1) * share


RESNET8, RESNET20, RESNET56 = (partial(nets.resnet, units=units) for units in (1, 3, 9))
WRN_16_4 = partial(nets.resnet, units=2, widening=4)
_PRETRAINED = {
    "weight_decay": 1e-4,
    "shape": (224, 224),
    "is_pretrained": True,
    "steering_images": 500,
}
OVERFIT = {
    "long": Row(RESNET56, 100, 40_000, "step"),
    "little": Row(WRN_16_4, 100, 10_000, "cosine"),
    "narrow-little": Row(RESNET20, 100, 10_000, "cosine", methods=USUAL_METHODS + AS_SCRIPTS_DO),
    "vgg": Row(nets.vgg11, 100, 10_000, "cosine", 0.05),
    "tune-long": Row(nets.resnet18, 100, 1_000, "cosine", 0.05, **_PRETRAINED),
}
UNDERFIT = {
    "wide": Row(WRN_16_4, 25, 40_000, "step"),
    "tiny-long": Row(RESNET8, 100, 40_000, "cosine"),
    "short": Row(RESNET20, 36, 40_000, "step"),
    "tune-0.05": Row(nets.resnet18, 15, 5_000, "step", 0.05, **_PRETRAINED),
}
_CAMVID = {
    "data": "camvid",
    "batch_size": 8,
    "shape": camvid.SHAPE,
    "methods": (*USUAL_METHODS, "adaptive by=loss"),
}
OTHER_DATA = {
    "cifar10": Row(RESNET20, 100, 40_000, "cosine", data="cifar10"),
    "camvid": Row(nets.Segmenter, 100, 367, "cosine", 0.05, **_CAMVID),
    "camvid-little": Row(nets.Segmenter, 500, 48, "cosine", 0.05, **_CAMVID),
}
ROWS = {
    **OVERFIT,
    **UNDERFIT,
    **OTHER_DATA,
    "mixup": OVERFIT["narrow-little"]._replace(has_mixup=True, methods=("nothing", "adaptive")),
    # As many more images as the schedule is steered by, to show what holding them out costs.
    "narrow-12000": OVERFIT["narrow-little"]._replace(images=12_000, methods=("nothing",)),
    "short-42000": UNDERFIT["short"]._replace(images=42_000, methods=("nothing",)),
}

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
    by: str = "error"  # what steers the schedule: that, or "loss"
    every: int = 1  # epochs from one update of the schedule to the next
    images: int | None = None  # to steer by, if fewer than the row's
    forget: int | None = None  # the epoch after which the schedule is made anew, as by a resume


def parse_method(text: str) -> Method:
    """A name and any keywords, as in "adaptive goal=0.8 every=5" or "ramp p=0.05 axes=2,3"."""
    name, *words = text.split() or [""]
    if name not in METHODS:
        raise ValueError(f"--methods must begin with one of {', '.join(METHODS)}, got {text!r}")
    keywords = {}
    for word in words:
        key, _, value = word.partition("=")
        if not value or name == "nothing":
            raise ValueError(f"--methods takes KEY=VALUE after a regularizer, got {text!r}")
        try:
            keywords[key] = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            keywords[key] = value

    def take(*keys: str) -> dict[str, Any]:
        return {key: keywords.pop(key) for key in keys if key in keywords and name == "adaptive"}

    schedule, loop = take("goal", "gain"), take("every", "images", "forget")
    if not all(isinstance(each, int) and each > 0 for each in loop.values()):
        raise ValueError(f"--methods needs whole numbers from 1 up for {list(loop)}, got {text!r}")
    measure = take("by")
    if measure.get("by", "loss") not in ("error", "loss"):
        raise ValueError(f"--methods takes by=error or by=loss, got {text!r}")
    return Method(name, keywords, schedule, **measure, **loop)
