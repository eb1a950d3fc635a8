"""Keeps added layers in a net whose blocks are replaced later, as in a switch to SyncBatchNorm.

An added layer is spliced onto a Gluon block, which is called its *host*. If the host is replaced,
the layer would leave the net with it. So a net remembers its hosts, and `restore_layers` moves each
such layer to the block that has taken its host's place.
"""

from __future__ import annotations

from typing import Any

from .._runtime.library import warn
from . import blocks, splicing

_KEY = "_dropblock_hosts"


class _Hosts:
    """The splices of a net's added layers, each with the path of its host.

    The list is wrapped in a class, because Gluon searches a block's bare lists for blocks that are
    not registered as children.
    """

    def __init__(self) -> None:
        self.splices: list[tuple[str, splicing.Splice]] = []


def remember(net: Any, layers: list[Any]) -> None:
    """Notes in `net` the hosts of these newly added layers.

    This makes a new `_Hosts` and leaves the earlier one unchanged, so that an interrupted
    `add_dropblock` can put the earlier one back.
    """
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
    """Whether a layer can move from its replaced host to `successor`.

    Neither block may have children, since a larger block may compute something else. The layer must
    be the host's only one and run behind it, and the successor must have no layer yet.
    """
    is_free = successor is not None and not splicing.has_layer(successor)
    is_plain = is_free and not (successor._children or splice.block._children)
    return (
        is_plain
        and splicing.splices_of(splice.block) == [splice]
        and type(splice) is splicing.Splice
    )


def restore_layers(net: Any) -> None:
    """Moves the layer of each replaced host to the new block, or warns that the layer is lost."""
    hosts = vars(net).get(_KEY)
    if not hosts or all(_block_at(net, path) is each.block for path, each in hosts.splices):
        return
    paths = blocks.paths_in(net)
    kept, lost, has_moved = [], [], False
    for path, first in hosts.splices:
        splice = next((s for s in splicing.splices_of(first.block) if s.layer is first.layer), None)
        if not splice:
            continue  # The layer has been removed.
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
