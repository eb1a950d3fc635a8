"""Walks a network's tree of Gluon blocks, and finds the blocks that hold a given block."""

from __future__ import annotations

from typing import Any, Iterator

import mxnet as mx

from .._graph import records
from .._runtime import checks, instances
from . import splicing

# This holds every Gluon block of the process. Gluon keeps no link from a block to its parents, so
# we find the parents by searching here.
register = instances.Register()


def _is_whole(block: Any) -> bool:
    return "_children" in vars(block)


def children_of(block: Any) -> list[tuple[str, Any]]:
    """Returns a block's children with their keys, followed by the layers spliced onto the block.

    MXNet does not count a spliced layer as a child. See splicing.py.
    """
    spliced = [(splice.key, splice.layer) for splice in splicing.splices_of(block)]
    # A pickle that is still being read, or that has failed, can leave a child without attributes.
    return [(key, each) for key, each in (*block._children.items(), *spliced) if _is_whole(each)]


def path_of(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


def walk(net: Any) -> Iterator[tuple[str, Any]]:
    """Yields each block once, parents first, with its path as ``save_parameters`` spells it."""
    checks.instance("net", net, mx.gluon.Block, "a gluon.Block")
    seen, pending = set(), [("", net)]
    while pending:
        path, block = pending.pop()
        if id(block) not in seen:
            seen.add(id(block))
            yield path, block
            pending += [(path_of(path, key), each) for key, each in reversed(children_of(block))]


def paths_in(net: Any) -> instances.ByIdentity[str]:
    return instances.ByIdentity((block, path) for path, block in walk(net))


def own_records(block: Any) -> list[records.Record]:
    """Returns the record of a layer, or the records in a SymbolBlock's graph, or else nothing."""
    if isinstance(block, mx.gluon.SymbolBlock) and vars(block).get("_cached_graph"):
        return records.followed_by(block._cached_graph[1])
    record = vars(block).get("_record")
    return [record] if isinstance(record, records.Record) else []


def all_blocks() -> list[Any]:
    """Returns the process's Gluon blocks, except for those that are still being made or read."""
    return [block for block in register.members() if _is_whole(block)]


def with_graphs_of(net: Any) -> list[Any]:
    """Returns the blocks whose cached graph may contain a part of `net`.

    These can be blocks inside `net`, or blocks outside it that hold `net` or a part of it.
    """
    own = {id(block): block for _, block in walk(net)}
    known = {**{id(block): block for block in all_blocks()}, **own}
    cached = [block for block in known.values() if vars(block).get("_cached_graph")]
    return [block for block in cached if any(id(each) in own for _, each in walk(block))]


def forget_graphs(net: Any) -> None:
    for block in with_graphs_of(net):
        # `_clear_cached_op` clears the graph before the operator. Ctrl-C between the two would
        # leave a stale operator, which `with_graphs_of` could never find. So we clear the operator
        # first.
        block._cached_op = None
        block._clear_cached_op()
