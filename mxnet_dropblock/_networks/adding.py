"""Puts DropBlock into existing networks."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

import mxnet as mx
import numpy as np

from .._gluon import blocks, changing, hosts, peers
from .._gluon.layer import DropBlock, record_of, schedule_for
from .._rates.schedules import Schedule
from .._runtime import checks
from .._runtime.library import native, warn
from . import attaching, finding, recipes
from .naming import named_places
from .places import Place
from .surveying import Survey


def _seeds(seed: int | None, count: int, model: Any = None) -> list[int | None]:
    """None that a layer of `model` has, so that two calls with one seed make no twins."""
    if seed is None:
        return [None] * count
    taken = (
        set()
        if model is None
        else {p.record.options.get("seed") for p in finding.layer_paths(model)}
    )
    keys = (native.DropblockSequenceKey(checks.seed(seed), index) for index in itertools.count())
    return list(itertools.islice((key for key in keys if key not in taken), count))


def _for_each_place(name: str, one: str, values: Any, groups: list[list[Place]]) -> list[Any]:
    """From a value for each stage or item of after=, or for each place."""
    count = sum(map(len, groups))
    if len(values) == len(groups):
        return [value for value, group in zip(values, groups) for _ in group]
    if len(values) != count:
        raise checks.refusal(name, f"one {one} or {len(groups)} of them", values)
    return list(values)


def _rates(p: Any, keep_prob: Any, shares: list[float], groups: list[list[Place]]) -> list[float]:
    if keep_prob is not None or not isinstance(p, (list, tuple)):
        return [share * checks.rate(p, keep_prob) for share in shares]
    return [checks.fraction("p", each) for each in _for_each_place("p", "number", p, groups)]


def _block_sizes(block_size: Any, p: Any, groups: list[list[Place]]) -> list[Any]:
    is_list = isinstance(block_size, (list, tuple))
    if is_list and any(isinstance(each, (list, tuple)) for each in block_size):
        return _for_each_place("block_size", "block", block_size, groups)
    if isinstance(block_size, list) and len(block_size) > 1 and isinstance(p, (list, tuple)):
        warn(
            f"block_size={block_size} gives one size for each axis. Write it as a tuple to mean "
            f"that, or as {[(size,) for size in block_size]} for one block in each stage or place"
        )
    return [block_size] * sum(map(len, groups))


def _check_rank(layer: DropBlock, rank: int, place: str) -> None:
    fits = {
        "block_size": len(record_of(layer).settings.block) in (0, 1, rank - 2),
        "block_fraction": np.size(layer.block_fraction) in (1, rank - 2),
        "axes": all(-rank <= axis < rank for axis in np.ravel(layer.axes)),
        "layout": len(layer.layout or "") in (0, rank),
    }
    for name in (name for name in fits if not fits[name]):
        raise checks.refusal(
            name, f"suited to the {rank} dimensions of {place!r}", getattr(layer, name)
        )


def _layer_for(
    place: Place, net: Any, recipe: recipes.Recipe, options: dict[str, Any]
) -> DropBlock:
    features = place.features
    layout = features.layout if features else None
    if layout and layout.endswith("C"):
        options = {**options, "layout": options.get("layout") or layout}
    if recipe.drops_samples:
        rank = len(options.get("layout") or layout or "NCHW")
        options = {"axes": tuple(range(1, rank)), **options}
    if place.spot and not place.ways:
        layer = DropBlock(**{"prefix": place.spot.prefix, **options})
    else:
        with net.name_scope():
            layer = DropBlock(**options)
    if features and layout and not features.is_reshaped:
        _check_rank(layer, len(layout), place.name)
    record_of(layer).is_added = True
    return layer


def _with_one_ramp(options: dict[str, Any]) -> dict[str, Any]:
    """So that all layers of a call share its position."""
    schedule = schedule_for(options.get("ramp"), options["schedule"], options.get("count"))
    return {**options, "ramp": None, "schedule": schedule} if schedule else options


def make_layers(
    survey: Survey,
    recipe: recipes.Recipe,
    stages: Any,
    shortcuts: Any,
    after: Any,
    **arguments: Any,
) -> dict[Place, DropBlock]:
    """Making them all first leaves nothing half done."""
    if shortcuts is not None:
        checks.instance("shortcuts", shortcuts, bool, "True or False")
    gap = ""
    if after is None:
        found = recipe.places(survey, stages, shortcuts)
        groups, gap = list(found.values()), recipe.gap(survey, found)
        if not any(groups):
            raise ValueError(
                f"stages {list(found)} have no place for a layer; name some with after="
            )
    elif stages is not None or shortcuts is False:
        raise ValueError(
            "after= names the places itself, so leave out stages and shortcuts; "
            f"got stages={stages!r} and shortcuts={shortcuts!r}"
        )
    else:
        groups = named_places(survey, after)
    places = [place for group in groups for place in group]
    shares = recipe.shares(groups) if after is None else [1.0] * len(places)

    options = _with_one_ramp(recipes.with_settings_of(recipe, survey, arguments))
    p, keep_prob, block_size, seed = map(options.pop, ("p", "keep_prob", "block_size", "seed"))
    count = options.get("count")
    checks.alone("count", count, p=p, keep_prob=keep_prob)
    settings = zip(
        _rates(p, keep_prob, shares, groups) if count is None else [p] * len(places),
        _block_sizes(block_size, p, groups),
        _seeds(seed, len(places), survey.model),
    )
    layers = {
        place: _layer_for(
            place, survey.model, recipe, dict(options, p=p, block_size=size, seed=seed)
        )
        for place, (p, size, seed) in zip(places, settings)
    }
    for layer in layers.values() if after is None else ():
        record_of(layer).recipe = recipe.name
    if gap:
        warn(gap)
    return layers


def add_dropblock(
    net: Any,
    p: float | Sequence[float] = checks.DEFAULT_P,
    block_size: int | Sequence[int] | Sequence[Sequence[int]] = checks.DEFAULT_BLOCK_SIZE,
    schedule: Schedule | None = None,
    *,
    recipe: str | None = None,
    ramp: int | None = None,
    stages: Sequence[int] | None = None,
    shortcuts: bool | None = None,
    after: Any = None,
    keep_prob: float | None = None,
    seed: int | None = None,
    **options: Any,
) -> list[DropBlock]:
    """Put DropBlock layers into a network, in place. Checkpoints and predictions do not change.

    The usual call is ``add_dropblock(net, schedule=AdaptiveSchedule())``. Any exception,
    Ctrl-C included, leaves the network as it was.

    Parameters
    ----------
    net : gluon.Block
        Also a ``SymbolBlock``, or a network that holds one.
    p : float or list of float, optional
        The rate in the last of `stages`; the earlier ones get a quarter of it. Or a rate for each
        stage, for each item of `after`, or for each place. With no `ramp` or `schedule` it is
        constant. By default it is the recipe's.
    block_size : int, tuple of int, or list of tuples, default 7
        As for `DropBlock`. A list of tuples is read as a list of rates is.
    recipe : {'auto', 'paper', 'neck', 'stochastic-depth'}, default 'auto'
        Supplies the places, and the settings that are not given. 'auto' takes the branches in the
        last two stages of the backbone, or a detector's neck. Its `p` is 0.3 with an
        `AdaptiveSchedule`, and otherwise gentle, with a ramp of its own unless one is given.
        'paper' takes those stages' shortcuts too. 'neck' takes each level of a neck or a feature
        pyramid, and 'stochastic-depth' drops whole branches in all stages. Those have a `p` of 0.1,
        as does a call with `after` and no recipe.
    ramp, schedule, keep_prob, **options
        As for `DropBlock`. The layout comes from the network, and a `count` holds in every stage.
    stages : list of int, optional
        Counted from 1. By default the recipe's.
    shortcuts : bool, optional
        Whether to drop on the shortcuts too. By default as the recipe has it.
    after : block, class or str, or a list of them, optional
        In place of the stages: blocks, classes of blocks, paths such as ``'features.3'``, names of
        blocks or nodes, and patterns such as ``'*stage4*relu*'``. See `dropblock_places`.
    seed : int, optional
        Gives each layer a seed of its own, made from this one.

    Returns
    -------
    list of DropBlock
        The new layers.
    """
    if isinstance(net, mx.sym.Symbol):
        raise TypeError(f"net must be a gluon.Block, got {net!r}; use insert_dropblock for that")
    theirs = peers.layers_in(net)
    hosts.restore_layers(net)  # That is no part of this call's change, and must not be undone.
    with changing.whole_or_undone(net):
        survey = Survey(net)
        chosen = recipes.recipe_for(survey, recipe, stages, shortcuts, after)
        meets_peers = theirs and after is None and chosen.part == "stage"
        clash = (
            f"this net has {len(theirs)} DropBlock layers of GluonCV or ResNeSt, so ours drop twice"
        )
        remedy = "to have only ours, call replace_gluoncv_dropblock in place of add_dropblock"
        if meets_peers and chosen.name == "auto":
            raise ValueError(f"{clash}; {remedy}")
        options.update(p=p, block_size=block_size, keep_prob=keep_prob, seed=seed)
        layers = make_layers(
            survey, chosen, stages, shortcuts, after, ramp=ramp, schedule=schedule, **options
        )
        added = attaching.attach_to_net(survey, layers)
        hosts.remember(net, added)
        if meets_peers and any(peer.drop_prob > 0 for peer in theirs):
            warn(f"{clash}; {remedy}")
    return added


def insert_dropblock(
    symbol: Any,
    p: float | Sequence[float] = checks.DEFAULT_P,
    block_size: int | Sequence[int] | Sequence[Sequence[int]] = checks.DEFAULT_BLOCK_SIZE,
    schedule: Schedule | None = None,
    *,
    recipe: str | None = None,
    ramp: int | None = None,
    stages: Sequence[int] | None = None,
    shortcuts: bool | None = None,
    after: Any = None,
    keep_prob: float | None = None,
    seed: int | None = None,
    **options: Any,
) -> Any:
    """As `add_dropblock`, for a Symbol. Returns a new one, with the same inputs and outputs.

    `dropblock_layers` gives its layers.
    """
    checks.instance("symbol", symbol, mx.sym.Symbol, "a Symbol")
    survey = Survey(symbol)
    chosen = recipes.recipe_for(survey, recipe, stages, shortcuts, after)
    options.update(p=p, block_size=block_size, keep_prob=keep_prob, seed=seed)
    layers = make_layers(
        survey, chosen, stages, shortcuts, after, ramp=ramp, schedule=schedule, **options
    )
    return attaching.with_layers(survey.model, layers)


def replace_gluoncv_dropblock(
    net: Any,
    schedule: Schedule | None = None,
    *,
    p: float | None = None,
    seed: int | None = None,
    **options: Any,
) -> list[DropBlock]:
    """Turn each DropBlock layer of GluonCV or of ``resnest`` into ours, in place, and return them.

    They keep their block sizes, and their rates unless `p` is given. If all their rates are 0 and
    there is a schedule or a ramp, they get the `p` of ``recipe='auto'``. Their package's
    ``DropBlockScheduler`` goes on setting their `p`.

    `seed` and the other options are as for `add_dropblock`. With
    ``edges='centered', calibrate=False``, blocks fall as theirs did.
    """
    theirs = peers.layers_in(net)
    if not theirs:
        kind = type(net).__name__
        raise ValueError(
            f"net must hold a DropBlock of GluonCV or resnest, but this {kind} has none"
        )
    options = _with_one_ramp({**options, "schedule": schedule})
    if p is None and options["schedule"] and not any(each.drop_prob for each in theirs):
        p = recipes.rate_of_auto(Survey(net), None, options["schedule"])["p"]
    with net.name_scope():
        ours = [
            DropBlock(old.drop_prob if p is None else p, old.block_size, seed=seed, **options)
            for old, seed in zip(theirs, _seeds(seed, len(theirs), net))
        ]
    with changing.whole_or_undone(net):
        for old, new in zip(theirs, ours):
            peers.convert(old, new)
        blocks.forget_graphs(net)
    return theirs
