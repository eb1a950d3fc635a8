"""What the accuracy study compares: its rows, which are nets and runs, and its methods."""

from __future__ import annotations

import ast
from functools import partial
from typing import Any, Callable, NamedTuple

import accuracy_nets as nets

BATCH_SIZE = 128


class Row(NamedTuple):
    net: Callable[[int], Any]  # given the number of classes
    epochs: int
    images: int | None = None  # to train on, if not all
    side: int = 32  # of the images that the net gets
    learning_rate: float = 0.1
    weight_decay: float = 5e-4
    is_pretrained: bool = False
    scores_each_epoch: bool = False  # and not the last alone
    methods: tuple[str, ...] = ("nothing", "auto", "paper")


RESNET56 = partial(nets.resnet, units=9)
# Each at the rate that did best in the screening.
RIVALS = "cells p=0.25", "channels p=0.05", "stochastic-depth p=0.2"
ROWS = {
    "long": Row(RESNET56, 100, methods=("nothing", "auto", "paper", *RIVALS)),
    "short": Row(RESNET56, 36),
    "vgg": Row(nets.vgg11, 36),
    "little": Row(partial(nets.resnet, units=2, widening=4), 100, images=10_000),
    "tune": Row(nets.resnet18, 15, 5_000, 224, 0.2, 1e-4, is_pretrained=True),
    "tune-0.05": Row(nets.resnet18, 15, 5_000, 224, 0.05, 1e-4, is_pretrained=True),
    "tune-0.6": Row(nets.resnet18, 15, 5_000, 224, 0.6, 1e-4, is_pretrained=True),
    "wide": Row(partial(nets.resnet, units=2, widening=4), 25),
    "short-20": Row(partial(nets.resnet, units=3), 36),
    "short-32": Row(partial(nets.resnet, units=5), 36),
    "tang": Row(
        RESNET56,
        200,
        scores_each_epoch=True,
        methods=("nothing", "Dropout", "SpatialDropout", "DropBlock"),
    ),
}
USUAL_ROWS = ["long", "short", "vgg", "little", "tune"]

TANGS_PLACES = {"after": "3.*.branch.[25]"}  # both convolutions of each unit in the last stage
BRANCHES = {"recipe": "paper", "shortcuts": False}
# Keywords of add_dropblock.
METHODS: dict[str, dict[str, Any]] = {
    "nothing": {},
    **{name: {"recipe": name} for name in ("auto", "paper", "stochastic-depth")},
    "branches": BRANCHES,
    "cells": {**BRANCHES, "block_size": 1, "normalize": "expected"},  # Dropout
    "channels": {**BRANCHES, "axes": (2, 3), "normalize": "expected"},  # SpatialDropout
    "Dropout": {**TANGS_PLACES, "p": 0.2, "block_size": 1, "normalize": "expected"},
    "SpatialDropout": {**TANGS_PLACES, "p": 0.09, "axes": (2, 3), "normalize": "expected"},
    "DropBlock": {**TANGS_PLACES, "p": 0.09, "block_size": 6, "calibrate": False},
}


def keywords_of(method: str) -> dict[str, Any]:
    """A method is a name and any further keywords, as in "branches p=0.2 edges=uniform".

    One is the study's own: `rise`, the share of the run over which the rate rises, by default 1.
    """
    name, *words = method.split() or [""]
    if name not in METHODS:
        raise ValueError(f"--methods must begin with one of {', '.join(METHODS)}, got {method!r}")
    keywords = dict(METHODS[name])
    for word in words:
        key, _, text = word.partition("=")
        if not text or name == "nothing":
            raise ValueError(f"--methods takes KEY=VALUE after a regularizer, got {method!r}")
        try:
            keywords[key] = ast.literal_eval(text)
        except (SyntaxError, ValueError):
            keywords[key] = text
    rise = keywords.get("rise", 1)
    if not isinstance(rise, (int, float)) or not 0 < rise <= 1:
        raise ValueError(f"--methods needs a rise above 0 and at most 1, got {method!r}")
    return keywords


def learning_rate_share(epochs_done: float, epochs: int) -> float:
    """It warms up for an epoch, and falls to a fifth at 30, 60 and 80% of the run."""
    falls = sum(10 * epochs_done > tenths * epochs for tenths in (3, 6, 8))
    return min(epochs_done, 1) * 0.2**falls
