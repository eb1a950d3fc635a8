"""A model's graph, with the block or the symbol that each node comes from."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator

import mxnet as mx
from mxnet.gluon import nn

from .._analysis.anatomy import Anatomy
from .._gluon import blocks, tracing
from .._graph.graph import Graph, Node, Output
from .._portable import form as portable_form
from .._runtime.instances import ByIdentity


@dataclass(eq=False)
class Call:
    """One call of a block. Its tensors are symbols while it is traced, and then Outputs."""

    block: Any
    parent: Call | None
    inputs: list[Any]  # None for an argument that is not one tensor
    outputs: list[Any] = field(default_factory=list)
    given: list[Any] = field(default_factory=list)  # all its arguments' tensors, also nested ones
    returns_one: bool = False  # a tensor, and not a list of one


def _is_tensor(value: Any) -> bool:
    return isinstance(value, mx.sym.Symbol) and len(value.as_nd_ndarray()) == 1


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, mx.sym.Symbol):
        return list(value.as_nd_ndarray())
    if isinstance(value, dict):
        value = list(value.values())
    is_nested = isinstance(value, (list, tuple))
    return [tensor for each in value for tensor in _tensors_in(each)] if is_nested else []


def symbol_of(holder: Any) -> Any:
    """A holder is a Symbol or a SymbolBlock."""
    return holder if isinstance(holder, mx.sym.Symbol) else holder._cached_graph[1]


def _simplified(graph: Graph) -> Graph:
    """Without the nodes that AMP and the portable path add, which would hide its structure."""
    for node in graph.dropblock_nodes():
        portable_form.make_full(node)
    casts = [node for node in graph.nodes() if node.op in ("amp_cast", "amp_multicast")]
    graph.replace({Output(n, at): each for n in casts for at, each in enumerate(n.inputs)})
    return graph


def _ways_to_call(block: Any) -> Iterator[tuple[bool, Callable[[], list[Any]]]]:
    """Whether to train, and the arguments. A detector may need its labels in training."""
    for training in (True, False):
        if getattr(block, "_in_format", None):
            yield training, functools.partial(tracing.arguments_as_before, block)
        for with_optional in (False, True):
            yield training, functools.partial(tracing.arguments_by_signature, block, with_optional)


def _kind_of_units(block: Any) -> Any:
    """The one class of a container's children, if they are made of blocks. Otherwise the block."""
    is_container = isinstance(block, (nn.Sequential, nn.HybridSequential))
    kinds = {type(each) if each._children else None for each in block} if is_container else set()
    return kinds.pop() or block if len(kinds) == 1 else block


def _chains_in(block: Any) -> Iterator[list[Any]]:
    """Its children. Three containers or more of like units, in a row, are a backbone's stages."""
    for _, group in itertools.groupby(
        (each for _, each in blocks.children_of(block)), _kind_of_units
    ):
        alike = list(group)
        yield from [alike] if len(alike) > 2 else ([each] for each in alike)


class Survey:
    """Where a net cannot run on symbols, its largest parts that can are laid side by side.

    It marks no node, since MXNet hands a node's attributes to its operator, which may refuse them.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.calls: list[Call] = []  # in the order in which they return
        self.failure: str | None = None  # why the model could not be traced as a whole
        self.is_training = True
        self.paths: ByIdentity[str] = ByIdentity()
        self._events: list[tuple[Call, bool]] = []  # each call's start, and its return
        self._makers: dict[Node, Call | None] = {}
        self._origins: dict[Node, tuple[Any, int]] = {}
        if isinstance(model, mx.sym.Symbol):
            graph = Graph.of(model)
            self._origins = {node: (model, index) for index, node in enumerate(graph.nodes())}
            self.graph = _simplified(graph)
        else:
            self.paths = blocks.paths_in(model)
            self.graph = self._graph_of(self._trace_parts([model]))

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.graph)

    @functools.cached_property
    def calls_by_block(self) -> ByIdentity[list[Call]]:
        found: ByIdentity[list[Call]] = ByIdentity((call.block, []) for call in self.calls)
        for call in self.calls:
            found[call.block].append(call)
        return found

    def call_of(self, node: Node) -> Call | None:
        """The innermost call that made a node, unless that is a SymbolBlock's."""
        return None if self.origin_of(node) else self._makers.get(node)

    def origin_of(self, node: Node) -> tuple[Any, int] | None:
        """The Symbol or SymbolBlock that holds a node, and its index in that one's graph."""
        return None if node.is_variable else self._origins.get(node)

    def path_of(self, node: Node) -> str | None:
        """That of the block whose own code or graph holds a node."""
        call, origin = self.call_of(node), self.origin_of(node)
        if origin:
            return None if origin[0] is self.model else self.paths[origin[0]]
        return self.paths[call.block] if call else None

    def name_of(self, node: Node) -> str:
        """As ``after=`` takes it: its block's path, or in a graph its own name."""
        return (not self.origin_of(node) and self.path_of(node)) or node.name

    def _trace_parts(self, chain: list[Any]) -> list[Any]:
        errors = []
        for training, make_arguments in _ways_to_call(chain[0]):
            try:
                outputs = self._trace(chain, training, make_arguments())
            except Exception as error:  # each block that needs arrays fails in its own way
                errors.append(error)
            else:
                self.is_training &= training
                return outputs
        plainest = errors[-2]  # in prediction, and without the optional arguments
        self.failure = self.failure or f"{type(plainest).__name__}: {plainest}".splitlines()[0]
        parts = _chains_in(chain[0]) if len(chain) == 1 else ([each] for each in chain)
        return [tensor for part in parts for tensor in self._trace_parts(part)]

    def _trace(self, chain: list[Any], training: bool, arguments: list[Any]) -> list[Any]:
        running: list[Call] = []
        events: list[tuple[Call, bool]] = []

        def enter(block: Any, args: tuple[Any, ...]) -> None:
            inputs = [each.as_nd_ndarray() if _is_tensor(each) else None for each in args]
            parent = running[-1] if running else None
            running.append(Call(block, parent, inputs, given=_tensors_in(args)))
            events.append((running[-1], False))

        def leave(block: Any, args: tuple[Any, ...], output: Any) -> None:
            call = running.pop()
            call.outputs, call.returns_one = _tensors_in(output), _is_tensor(output)
            events.append((call, True))

        for root in chain:
            with tracing.leaving_no_mark(root, is_rough=True), mx.autograd.pause(training):
                for _, block in blocks.walk(root):
                    block.register_forward_pre_hook(enter)
                    block.register_forward_hook(leave)
                arguments = [root(*arguments)]
        outputs = _tensors_in(arguments)
        if not outputs:
            raise TypeError("it returns no symbol")
        self._events += events
        self.calls += [call for call, has_returned in events if has_returned]
        return outputs

    def _graph_of(self, outputs: list[Any]) -> Graph:
        """Names need not be unique, so the calls' tensors are found by making them outputs too."""
        lists = [outputs, *(each for c in self.calls for each in (c.inputs, c.outputs, c.given))]
        symbols = [each for tensors in lists for each in tensors if each is not None]
        whole = Graph.of(mx.sym.Group(symbols)) if symbols else Graph([])

        def share_out_heads() -> None:
            heads = iter(whole.heads)
            for tensors in lists:
                tensors[:] = [None if each is None else next(heads) for each in tensors]

        share_out_heads()
        for call, has_returned in self._events:
            self._attribute(call, has_returned)
        _simplified(whole)
        share_out_heads()
        return Graph(outputs)

    def _attribute(self, call: Call, has_returned: bool) -> None:
        """Its parent made what is new in its arguments. It made what is new when it returns."""
        pending = [each.node for each in (call.outputs if has_returned else call.given)]
        new = []
        while pending:
            node = pending.pop()
            if node not in self._makers:
                self._makers[node] = call if has_returned else call.parent
                new.append(node)
                pending += [each.node for each in node.inputs]
        if has_returned and isinstance(call.block, mx.gluon.SymbolBlock):
            self._find_origins(call, new)

    def _find_origins(self, call: Call, made: list[Node]) -> None:
        """A SymbolBlock's call copies its graph, so the two can be walked in step."""
        graph, pending = Graph.of(symbol_of(call.block)), []
        indices = {node: index for index, node in enumerate(graph.nodes())}
        for at, (head, *_) in enumerate(graph.heads):
            # A subclass may compute more from the graph's outputs.
            nodes = [*(each.node for each in call.outputs[at : at + 1]), *made]
            pending += [(n, head) for n in nodes if (n.op, n.name) == (head.op, head.name)][:1]
        while pending:
            copy, node = pending.pop()
            if not node.is_variable and copy not in self._origins:
                self._origins[copy] = call.block, indices[node]
                pending += [(a.node, b.node) for a, b in zip(copy.inputs, node.inputs)]
