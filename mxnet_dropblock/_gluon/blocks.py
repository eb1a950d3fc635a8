"""Walking a network's tree of blocks."""

from __future__ import annotations

from typing import Any, Iterator

import mxnet as mx

from .._graph import records
from .._runtime import checks, instances
from . import splicing

# Every Gluon block of the process. Gluon keeps no link from a block to its parents.
register = instances.Register()


def _is_whole(block: Any) -> bool:
    return "_children" in vars(block)


def children_of(block: Any) -> list[tuple[str, Any]]:
    """With the layers that are spliced onto the block, which MXNet does not count as children."""
    spliced = [(splice.key, splice.layer) for splice in splicing.splices_of(block)]
    # A pickle that is still being read, or that has failed, can leave a child without attributes.
    return [(key, each) for key, each in (*block._children.items(), *spliced) if _is_whole(each)]


def path_of(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


def walk(net: Any) -> Iterator[tuple[str, Any]]:
    """Each block once, parents first, with its path as ``save_parameters`` spells it."""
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
    """A layer's record, or those in the graph of a SymbolBlock."""
    if isinstance(block, mx.gluon.SymbolBlock) and vars(block).get("_cached_graph"):
        return records.followed_by(block._cached_graph[1])
    record = vars(block).get("_record")
    return [record] if isinstance(record, records.Record) else []


def all_blocks() -> list[Any]:
    """Returns the process's Gluon blocks, except for those that are still being made or read."""
    return [block for block in register.members() if _is_whole(block)]


def with_graphs_of(net: Any) -> list[Any]:
    """The blocks that have cached a graph with a part of `net` in it, also those that hold it."""
    own = {id(block): block for _, block in walk(net)}
    known = {**{id(block): block for block in all_blocks()}, **own}
    cached = [block for block in known.values() if vars(block).get("_cached_graph")]
    return [block for block in cached if any(id(each) in own for _, each in walk(block))]


def forget_graphs(net: Any) -> None:
    for block in with_graphs_of(net):
        # MXNet clears the graph first. Ctrl-C could then leave an operator that no change finds.
        block._cached_op = None
        block._clear_cached_op()
