"""Added layers that were children of their Gluon blocks, where today they are spliced on."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from .._gluon import shortcuts, splicing
from .._gluon.layer import DropBlock


@contextlib.contextmanager
def as_children(splices: list[splicing.Splice]) -> Iterator[None]:
    """While ``Block.load`` reads a file of the first release."""
    for splice in splices:
        splice.block._children[splice.key] = splice.layer
    try:
        yield
    finally:
        for splice in splices:
            del splice.block._children[splice.key]


def _is_added(child: Any) -> bool:
    return isinstance(child, DropBlock) and child._record.is_added


def splice_children(block: Any) -> None:
    """For a block out of a pickle, so that `remove_dropblock` finds its layers."""
    children = block._children
    # A ResNet's unit of v1 had the layer of its identity shortcut in place of a projection.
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
