"""Puts DropBlock into existing networks, and takes it out again."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

import mxnet as mx

from .._gluon import blocks, splicing
from .._gluon.layer import DropBlock
from .._gluon.schedules import Schedule
from .._graph import stripping
from .._graph.graph import Graph
from .._runtime import checks, records
from .._runtime.library import native
from . import resnets

_EARLIER_SHARE = 0.25  # of the last stage's rate, as the paper's authors had it


def _make_layers(
    net: Any, settings: Iterable[tuple[float, Any]], seed: int | None, options: dict[str, Any]
) -> list[DropBlock]:
    """A layer for each rate and block size. Making them all first leaves nothing half done."""
    if seed is not None:
        seed = checks.seed(seed)
    with net.name_scope():
        return [
            DropBlock(
                p,
                block_size,
                seed=None if seed is None else native.DropblockSequenceKey(seed, index),
                **options,
            )
            for index, (p, block_size) in enumerate(settings)
        ]


def _rates(p: Any, keep_prob: Any, shares: list[float]) -> list[float]:
    if keep_prob is not None or not isinstance(p, (list, tuple)):
        return [share * checks.rate(p, keep_prob) for share in shares]
    if len(p) != len(shares):
        raise checks.refusal("p", f"one number or {len(shares)} of them", p)
    return [checks.fraction("p", each) for each in p]


def _places_by_stage(net: Any, stages: Any, shortcuts: bool) -> list[list[resnets.Place]]:
    units = resnets.find_stages(net)
    for stage in units:
        if any(isinstance(each, DropBlock) for unit in stage for _, each in blocks.walk(unit)):
            raise ValueError("net already has DropBlock in its units; assign p on those layers")
    if stages is None:
        stages = range(1, len(units) + 1)[-2:]
    if not isinstance(stages, (list, tuple, range)) or not stages:
        raise checks.refusal("stages", "a list of stage numbers", stages)
    numbers = [checks.integer("each of stages", each, 1, len(units)) for each in stages]
    if numbers != sorted(set(numbers)):
        raise checks.refusal("stages", "in rising order", stages)
    return [
        [place for unit in units[number - 1] for place in resnets.places_in(unit, shortcuts)]
        for number in numbers
    ]


def _places_after(net: Any, after: Any) -> list[list[resnets.Place]]:
    by_path, chosen = dict(blocks.walk(net)), []
    for each in after if isinstance(after, (list, tuple)) and after else [after]:
        block = by_path.get(each) if isinstance(each, str) else each
        if not any(block is known for known in by_path.values()):
            raise checks.refusal("each of after", "a block of net, or its path", each)
        if splicing.has_layer(block) or block in chosen:
            raise checks.refusal("each of after", "a block with no DropBlock behind it yet", each)
        chosen.append(block)
    return [[functools.partial(splicing.Splice, block)] for block in chosen]


def add_dropblock(
    net: Any,
    p: float | Sequence[float] = checks.DEFAULT_P,
    block_size: int | Sequence[int] = 7,
    schedule: Schedule | None = None,
    *,
    stages: Sequence[int] | None = None,
    shortcuts: bool = True,
    after: Any = None,
    keep_prob: float | None = None,
    seed: int | None = None,
    **options: Any,
) -> list[DropBlock]:
    """Put DropBlock layers into a network, in place. Checkpoints and predictions do not change.

    In a ResNet they go where the paper's authors put them: after each inner ReLU of a unit, at the
    end of its branch, and on its shortcut. An error leaves the network as it was.

    Parameters
    ----------
    net : gluon.Block
        A ResNet v1 or v2 of ``gluon.model_zoo`` or GluonCV, one of GluonCV's v1b family, or a
        network that holds one. With `after`, any network.
    p : float or list of float, default 0.1
        The rate in the last of `stages`; the earlier ones get a quarter of it. Or a rate for each
        stage, or for each block of `after`.
    block_size, schedule, keep_prob, **options
        As for `DropBlock`.
    stages : list of int, optional
        Counted from 1. By default the last two.
    shortcuts : bool, default True
        Whether to drop on the shortcuts too.
    after : list of gluon.Block or str, optional
        In place of a ResNet's places: the blocks whose outputs are to be dropped, or their paths,
        such as ``'features.3'``.
    seed : int, optional
        Gives each layer a seed of its own, made from this one.

    Returns
    -------
    list of DropBlock
        The new layers.
    """
    checks.instance("shortcuts", shortcuts, bool, "True or False")
    if after is None:
        groups = _places_by_stage(net, stages, shortcuts)
        shares = [_EARLIER_SHARE] * (len(groups) - 1) + [1]
    elif stages is not None or not shortcuts:
        raise ValueError(f"after= excludes stages={stages!r} and shortcuts={shortcuts!r}")
    else:
        groups = _places_after(net, after)
        shares = [1] * len(groups)

    rates = _rates(p, keep_prob, shares)
    settings = [(rate, block_size) for rate, group in zip(rates, groups) for _ in group]
    layers = _make_layers(net, settings, seed, dict(options, schedule=schedule))
    for place, layer in zip((place for group in groups for place in group), layers):
        place(layer)
        layer._record.is_added = True
    blocks.forget_graphs(net)
    return layers


def _is_added(layer: Any) -> bool:
    return isinstance(layer, DropBlock) and layer._record.is_added


def _remove_from_graph(block: Any) -> list[DropBlock]:
    inputs, symbol = block._cached_graph
    added = [record for record in records.followed_by(symbol) if record.is_added]
    if added:
        graph = Graph.of(symbol)
        stripping.strip(graph, lambda node: node.record in added)
        block._cached_graph = inputs, graph.to_symbol()
    return list(map(DropBlock._of, added))


def remove_dropblock(net: Any) -> list[DropBlock]:
    """Undo `add_dropblock` in place, and return the layers that it had added.

    Layers that are part of the network's own code stay. To turn those off, assign ``p = 0``.
    """
    removed = []
    for _, block in list(blocks.walk(net)):
        splice, children = splicing.splice_of(block), block._children
        if splice:
            splice.undo()
            removed.append(splice.layer)
        if _is_added(children.get("downsample")):
            removed.append(children.pop("downsample"))
            vars(block)["downsample"] = None
        # In a pickle of the first release, a layer behind a container is its last child.
        if _is_added(children.get(splicing.KEY)) and splicing.KEY not in vars(block):
            removed.append(children.pop(splicing.KEY))
        if isinstance(block, mx.gluon.SymbolBlock):
            removed += _remove_from_graph(block)
    if removed:
        blocks.forget_graphs(net)
    return sorted(set(removed), key=lambda layer: layer._record.number)


def replace_gluoncv_dropblock(
    net: Any, schedule: Schedule | None = None, *, seed: int | None = None, **options: Any
) -> list[DropBlock]:
    """Turn each of GluonCV's DropBlock layers into ours, in place, and return them.

    They keep their rates and block sizes. GluonCV's ``DropBlockScheduler`` no longer reaches them,
    so pass a `schedule`. `seed` and the other options are as for `add_dropblock`.
    """
    theirs = [
        block
        for _, block in blocks.walk(net)
        if any(kind.__module__ == "gluoncv.nn.dropblock" for kind in type(block).__mro__)
    ]
    if not theirs:
        raise ValueError(
            f"net must hold a DropBlock of GluonCV, but this {type(net).__name__} has none"
        )
    settings = [(block.drop_prob, block.block_size) for block in theirs]
    for old, new in zip(
        theirs, _make_layers(net, settings, seed, dict(options, schedule=schedule))
    ):
        # The object stays, so it makes no difference how its parent holds it.
        old.__class__, old.__dict__ = DropBlock, vars(new)
        old._hold(new._record)
    blocks.forget_graphs(net)
    return theirs
