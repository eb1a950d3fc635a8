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
    """Returns a seed for each of `count` new layers, or None for each if `seed` is None.

    It skips the seeds that the layers of `model` already use, so that two calls with the same seed
    do not make layers that draw the same masks.
    """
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
    """Returns a value for each place, given a value for each group or for each place.

    A group holds the places of one stage, or of one item of ``after=``. For the error message,
    `name` is the argument's name, and `one` is the word for a single value.
    """
    count = sum(map(len, groups))
    if len(values) == len(groups):
        return [value for value, group in zip(values, groups) for _ in group]
    if len(values) != count:
        raise checks.refusal(name, f"one {one} or {len(groups)} of them", values)
    return list(values)


def _rates(p: Any, keep_prob: Any, shares: list[float], groups: list[list[Place]]) -> list[float]:
    """Returns each place's rate: its share of a single `p`, or its value from a list of rates."""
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
    """Refuses a layer whose settings do not suit a tensor with `rank` dimensions."""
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
    if place.location and not place.splicers:
        layer = DropBlock(**{"prefix": place.location.prefix, **options})
    else:
        with net.name_scope():
            layer = DropBlock(**options)
    if features and layout and not features.is_reshaped:
        _check_rank(layer, len(layout), place.name)
    record_of(layer).is_added = True
    return layer


def _with_one_ramp(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options with ``ramp=`` turned into one schedule for all the layers.

    Otherwise each layer would make a ramp of its own, and they would not share one position.
    """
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
    """Chooses the places and returns a new layer for each, without attaching any layer.

    All the layers are made before any is attached, so that a bad argument leaves nothing half done.
    """
    if shortcuts is not None:
        checks.instance("shortcuts", shortcuts, bool, "True or False")
    gap = ""
    if after is None:
        found = recipe.places(survey, stages, shortcuts)
        groups, gap = list(found.values()), recipe.gap(survey, found)
        if not any(groups):
            raise ValueError(
                f"stages {list(found)} have no place for a layer; name the places with after="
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
    if after is None:
        for layer in layers.values():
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
        The network to change. It may be a ``SymbolBlock``, or hold one.
    p : float or list of float, optional
        The fraction of each feature map to drop. The last of `stages` gets this rate, and the
        earlier stages get a quarter of it. In a neck, or with `after`, every place gets this rate.
        A list gives a rate for each stage, for each item of `after`, or for each place. If you give
        `p` with no `ramp` or `schedule`, the rate is constant. By default the recipe chooses `p`.
    block_size : int, tuple of int, or list of tuples, default 7, or 3 in a neck
        The size of the dropped blocks, as for `DropBlock`. A list of tuples gives a size for each
        stage, for each item of `after`, or for each place.
    recipe : {'auto', 'paper', 'neck', 'stochastic-depth'}, default 'auto'
        The recipe chooses the places, and the settings that you do not give.

        - 'auto' puts layers into the last two stages of the backbone, but not on the shortcuts of
          residual units. In a detector with a neck, it puts them into the neck instead. Its `p` is
          0.3 with an `AdaptiveSchedule`. Otherwise its `p` is at most 0.1, and lower for a narrow
          network or a short ramp. If you give no rate, ramp or schedule, it adds a ramp of 40,000
          steps.
        - 'paper' puts layers into the last two stages of the backbone, and on their shortcuts too.
        - 'neck' puts a layer on each level of a detector's neck or feature pyramid.
        - 'stochastic-depth' drops the whole branch of a residual unit, in all stages. The rate
          rises from 0 in the first unit to `p` in the last.

        The default `p` is 0.1 for the last three recipes, and for a call with `after` and no
        recipe.
    ramp, schedule, keep_prob, **options
        These mean the same as for `DropBlock`. The layout is read from the network's graph. Unlike
        `p`, a `count` is the same in every stage.
    stages : list of int, optional
        The stages that get layers, counted from 1. By default the recipe chooses them.
    shortcuts : bool, optional
        Whether to drop on the shortcuts of residual units too. By default the recipe decides.
    after : block, class or str, or a list of them, optional
        The places for the layers, to be given instead of `stages`. Each item is a Gluon block, a
        class of blocks, a path such as ``'features.3'``, the name of a block or a node, or a
        pattern such as ``'*stage4*relu*'``. `dropblock_places` lists the names.
    seed : int, optional
        If you give a seed, each layer gets a seed of its own, which is derived from yours.

    Returns
    -------
    list of DropBlock
        The new layers.
    """
    if isinstance(net, mx.sym.Symbol):
        raise TypeError(f"net must be a gluon.Block, got {net!r}; use insert_dropblock for that")
    theirs = peers.layers_in(net)
    # Moving earlier layers off replaced blocks is no part of this call's change, so an error below
    # must not undo it.
    hosts.restore_layers(net)
    with changing.whole_or_undone(net):
        survey = Survey(net)
        chosen = recipes.recipe_for(survey, recipe, stages, shortcuts, after)
        meets_peers = theirs and after is None and chosen.part == "stage"
        clash = (
            f"this net has {len(theirs)} DropBlock layers of GluonCV or ResNeSt, so with added "
            "layers it drops twice"
        )
        remedy = "to convert its layers, call replace_gluoncv_dropblock in place of add_dropblock"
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
    """Return a copy of a Symbol with DropBlock layers in it, and with the same inputs and outputs.

    The other arguments are those of `add_dropblock`. To get the new layers, call `dropblock_layers`
    on the result.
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
    """Convert a network's DropBlock layers from GluonCV or ``resnest`` into `DropBlock` layers.

    The layers are converted in place and returned. They keep their block sizes, and they keep their
    rates unless you give `p`. If all their rates are 0 and you give a schedule or a ramp, they get
    the `p` that ``recipe='auto'`` would choose. The ``DropBlockScheduler`` of GluonCV or
    ``resnest`` still works, and sets the `p` of the converted layers.

    `seed` and the other options mean the same as for `add_dropblock`. With ``edges='centered',
    calibrate=False``, the dropped blocks are placed as the original layers placed them.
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
