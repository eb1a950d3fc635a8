"""The commands that read a graph: plan and strip."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

import mxnet as mx

from .._gluon.layer import DropBlock
from .._graph.graph import Node, Output
from .._networks import adding, recipe_places, recipes, shapes
from .._networks.describing import as_table, as_text, block_on, map_of
from .._networks.places import Place
from .._networks.surveying import Survey
from .._passes.stripping import strip_dropblock
from .._runtime import checks, files
from .._runtime.library import warn

_LONG_RUN = 10**6  # the steps that plan assumes, since a recipe's rate may depend on them


def _load(file: str) -> Any:
    """Loads a symbol file, and raises ValueError if the file holds no valid graph.

    MXNet's reader crashes on some JSON that is not a graph, so the structure is checked first.
    """
    data = Path(file).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # MXNet cannot read a byte order mark.
        document = json.loads(text, strict=False)
        for at, node in enumerate(document["nodes"]):
            if not all(0 <= each[0] < at for each in node["inputs"]):
                raise ValueError(f"node {at} has an input that is not an earlier node")
        if not [document["nodes"][each[0]] for each in document["heads"]]:
            raise ValueError("it has no output")
        return mx.sym.load_json(text)
    except (LookupError, TypeError):
        raise ValueError(f"{file} is not a symbol file: it holds no graph") from None
    except (ValueError, mx.MXNetError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise ValueError(f"{file} is not a valid symbol file: {reason}") from None


def _from_zoo(name: str) -> Any:
    """Builds a net from MXNet's or GluonCV's model zoo, without downloading its weights."""
    try:
        return mx.gluon.model_zoo.vision.get_model(name)
    except ValueError:
        if importlib.util.find_spec("gluoncv"):
            build = importlib.import_module("gluoncv.model_zoo.model_zoo")._models.get(name.lower())
            if build:
                return _without_download(build)
    raise ValueError(
        f"{name} is neither a file nor the name of a net in MXNet's model zoo, or in GluonCV's if "
        "that is installed"
    )


def _without_download(build: Any) -> Any:
    """Calls a function that builds a GluonCV net, in such a way that it downloads nothing.

    A net with a backbone downloads the backbone's weights unless it gets ``pretrained_base=False``.
    The other nets refuse that argument, and so they are built without it.
    """
    try:
        return build(pretrained_base=False)
    except (TypeError, Warning):
        return build()


def _span(values: list[str]) -> str:
    first, last = values[0], values[-1]
    return first if len(set(values)) == 1 else f"{first} to {last}"


def _row(
    number: int, members: list[Node], survey: Survey, layers: dict[Place, DropBlock], shape: Any
) -> list[str]:
    """Returns the row of the plan for one stage of a backbone, or for one level of a neck.

    `members` are the stage's residual units and activations, or the level's one node. `shape` is
    the output shape of the last member.
    """
    anatomy = survey.anatomy
    sizes = map_of(shape, anatomy.maps[members[-1]].layout)
    units = [anatomy.units[node] for node in members if node in anatomy.units]
    nodes = {*members, *(node for unit in units for node in unit.branch)}
    stages = {place.stage for place in layers if place.node in nodes}
    layers = {p: layer for p, layer in layers.items() if p.stage in stages and p.can_be_reached}
    dropped = {place.node for place in layers}
    served = sum(not dropped.isdisjoint(unit.branch) for unit in units)
    row = [str(number), as_text(sizes) or "unknown", str(len(units)), str(served)]
    if not layers:
        return [*row, "0", "", ""]
    blocks = [block_on(sizes, layer) for layer in layers.values()]
    rates = [f"{layer.p:.3g}" for layer in layers.values()]
    return [*row, str(len(layers)), _span(blocks), _span(rates)]


def plan(model: str, input_shape: tuple[int, ...], recipe: str) -> str:
    """Returns a table of what a recipe would do to a net, given as a symbol file or a zoo name.

    The table has a row for each stage of the backbone, or for each level of a neck.
    """
    recipes.recipe_named(recipe)
    is_file = Path(model).exists() or model.endswith(".json")
    survey = Survey(_load(model) if is_file else _from_zoo(model))
    settings = {"p": checks.DEFAULT_P, "block_size": checks.DEFAULT_BLOCK_SIZE, "ramp": _LONG_RUN}
    unused = dict.fromkeys(("stages", "shortcuts", "after", "schedule", "keep_prob", "seed"))
    chosen = recipes.recipe_for(survey, recipe)
    layers = adding.make_layers(survey, chosen, **settings, **unused)
    unreached = [place.name for place in layers if not place.can_be_reached]
    if unreached:
        warn(f"{unreached} get no DropBlock, as no Gluon block returns those tensors")
    if chosen.part == "level":
        parts = [[level] for level in recipe_places.levels_of(survey)]
    else:
        parts = recipe_places.stages_of(survey)
    found = shapes.infer(survey, [Output(members[-1]) for members in parts], input_shape)
    rows = [[chosen.part, "map", "units", "with layers", "layers", "block", "rate"]]
    for number, (members, shape) in enumerate(zip(parts, found), 1):
        rows.append(_row(number, members, survey, layers, shape))
    return as_table(rows)


def strip(source: str, target: str) -> None:
    text = strip_dropblock(_load(source)).tojson(remove_amp_cast=False)
    with files.replacing(target) as path:
        path.write_text(text, encoding="utf-8")
