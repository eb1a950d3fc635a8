"""Handles added layers that were children of their Gluon blocks, and today are spliced on."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator

from .._gluon import blocks, shortcuts, splicing
from .._gluon.layer import DropBlock, record_of


def _count_blocks(block: Any) -> int:
    return 1 + sum(map(_count_blocks, block._children.values()))


@contextlib.contextmanager
def as_the_file_has_them(net: Any, prefix: str) -> Iterator[None]:
    """Makes the spliced layers children while ``Block.load`` reads a file of the first release.

    Such a file has more Gluon blocks than the net has, since it counts the layers among them.
    """
    splices = [each for _, block in blocks.walk(net) for each in splicing.splices_of(block)]
    saved = Path(f"{prefix}-model.json").read_bytes().count(b'{"orig_name":') if splices else 0
    if saved <= _count_blocks(net):
        splices = []
    for splice in splices:
        splice.block._children[splice.key] = splice.layer
    try:
        yield
    finally:
        for splice in splices:
            del splice.block._children[splice.key]


def _is_added(child: Any) -> bool:
    return isinstance(child, DropBlock) and record_of(child).is_added


def splice_children(block: Any) -> None:
    """Turns the added layers among an unpickled block's children into splices.

    `remove_dropblock` finds a block's added layers only through its splices.
    """
    children = block._children
    # A unit of a model zoo's ResNet v1 held the layer of its identity shortcut as `downsample`, the
    # child that otherwise holds a projection.
    if (
        _is_added(children.get("downsample"))
        and ".model_zoo." in type(block).hybrid_forward.__module__
    ):
        behind = splicing.splices_of(block)
        for splice in reversed(behind):
            splice.undo()
        vars(block)["downsample"] = None
        reader = "body" if "body" in children else "conv1"
        shortcuts.OnInput(block, children.pop("downsample"), [reader])
        for splice in behind:
            splice.redo()
    # In the first release, a layer behind a container was its last child.
    if _is_added(children.get(splicing.KEY)) and splicing.KEY not in vars(block):
        splicing.Splice(block, children.pop(splicing.KEY))
