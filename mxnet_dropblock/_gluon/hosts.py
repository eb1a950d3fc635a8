"""Keeps added layers in a net whose blocks are replaced afterwards, as for SyncBatchNorm.

A layer is spliced onto a Gluon block, its host, and would leave the net with it.
"""

from __future__ import annotations

from typing import Any

from .._runtime.library import warn
from . import blocks, splicing

_KEY = "_dropblock_hosts"


class _Hosts:
    """Not a bare list, which Gluon would search for blocks that are not registered."""

    def __init__(self) -> None:
        self.splices: list[tuple[str, splicing.Splice]] = []  # with each host's path


def remember(net: Any, layers: list[Any]) -> None:
    """The earlier record stays unchanged, so that an interrupted call can put it back."""
    added, hosts = set(layers), _Hosts()
    hosts.splices += vars(net).get(_KEY, hosts).splices
    for path, block in blocks.walk(net):
        hosts.splices += [
            (path, each) for each in splicing.splices_of(block) if each.layer in added
        ]
    vars(net)[_KEY] = hosts


def forget(net: Any) -> None:
    vars(net).pop(_KEY, None)


def _block_at(net: Any, path: str) -> Any:
    for key in filter(None, path.split(".")):
        net = net._children.get(key)
        if net is None:
            break
    return net


def _can_move(splice: splicing.Splice, successor: Any) -> bool:
    """Only from one plain block to another. A larger one may compute something else."""
    is_free = successor is not None and not splicing.has_layer(successor)
    is_plain = is_free and not (successor._children or splice.block._children)
    return (
        is_plain
        and splicing.splices_of(splice.block) == [splice]
        and type(splice) is splicing.Splice
    )


def restore_layers(net: Any) -> None:
    """Move the layer of each replaced block to its successor, or warn that it is gone."""
    hosts = vars(net).get(_KEY)
    if not hosts or all(_block_at(net, path) is each.block for path, each in hosts.splices):
        return
    paths = blocks.paths_in(net)
    kept, lost, has_moved = [], [], False
    for path, first in hosts.splices:
        splice = next((s for s in splicing.splices_of(first.block) if s.layer is first.layer), None)
        if not splice:
            continue  # it was removed
        if splice.block in paths:
            kept.append((paths[splice.block], splice))
        elif _can_move(splice, _block_at(net, path)):
            splice.undo()
            kept.append((path, splicing.Splice(_block_at(net, path), splice.layer)))
            has_moved = True
        else:
            lost.append(path)
    hosts.splices = kept
    if has_moved:
        blocks.forget_graphs(net)
    if lost:
        warn(
            f"the Gluon blocks at {lost} have been replaced, and their DropBlock layers have "
            "left the net with them. Call add_dropblock after changing the net"
        )
