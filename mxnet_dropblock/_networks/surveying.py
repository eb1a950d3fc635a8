"""A model's graph, with the block or the symbol that each node comes from."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator

import mxnet as mx

from .._gluon import blocks, tracing
from .._graph import portable_form
from .._graph.anatomy import Anatomy
from .._graph.graph import Graph, Node, Output

_CALL, _ORIGIN = "__dropblock_call__", "__dropblock_origin__"


@dataclass(eq=False)
class Call:
    """One call of a block. Its tensors are symbols while it is traced, and then Outputs."""

    block: Any
    parent: Call | None
    inputs: list[Any]  # None for an argument that is not one tensor
    outputs: list[Any] = field(default_factory=list)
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


class Survey:
    """Where a net cannot run on symbols, its largest parts that can are laid side by side."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.calls: list[Call] = []  # in the order in which they return
        self.failure: str | None = None  # why the model could not be traced as a whole
        self.is_training = True
        self.paths: dict[Any, str] = {}
        self._numbered: list[Call] = []
        self._holders: list[Any] = []
        if isinstance(model, mx.sym.Symbol):
            self.graph = _simplified(self._marked_graph(model))
        else:
            self.paths = {block: path for path, block in blocks.walk(model)}
            self.graph = self._graph_of(self._trace_parts(model))

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.graph)

    @functools.cached_property
    def calls_by_block(self) -> dict[Any, list[Call]]:
        found: dict[Any, list[Call]] = {}
        for call in self.calls:
            found.setdefault(call.block, []).append(call)
        return found

    def call_of(self, node: Node) -> Call | None:
        """The innermost call that made a node, unless that is a SymbolBlock's."""
        return self._numbered[int(node.attrs[_CALL])] if _CALL in node.attrs else None

    def origin_of(self, node: Node) -> tuple[Any, int] | None:
        """The Symbol or SymbolBlock that holds a node, and its index in that one's graph."""
        if _ORIGIN not in node.attrs or node.is_variable:
            return None
        holder, index = map(int, node.attrs[_ORIGIN].split())
        return self._holders[holder], index

    def path_of(self, node: Node) -> str | None:
        """That of the block whose own code or graph holds a node."""
        call, origin = self.call_of(node), self.origin_of(node)
        if origin:
            return None if origin[0] is self.model else self.paths[origin[0]]
        return self.paths[call.block] if call else None

    def name_of(self, node: Node) -> str:
        """As ``after=`` takes it: its block's path, or in a graph its own name."""
        return (not self.origin_of(node) and self.path_of(node)) or node.name

    def _marked_graph(self, holder: Any) -> Graph:
        graph = Graph.of(symbol_of(holder))
        for index, node in enumerate(graph.nodes()):
            node.attrs[_ORIGIN] = f"{len(self._holders)} {index}"
        self._holders.append(holder)
        return graph

    def _trace_parts(self, block: Any) -> list[Any]:
        errors = []
        for training, make_arguments in _ways_to_call(block):
            try:
                outputs = self._trace(block, training, make_arguments())
            except Exception as error:  # each block that needs arrays fails in its own way
                errors.append(error)
            else:
                self.is_training &= training
                return outputs
        plainest = errors[-2]  # in prediction, and without the optional arguments
        self.failure = self.failure or f"{type(plainest).__name__}: {plainest}".splitlines()[0]
        children = (child for _, child in blocks.children_of(block))
        return [tensor for child in children for tensor in self._trace_parts(child)]

    def _trace(self, root: Any, training: bool, arguments: list[Any]) -> list[Any]:
        running: list[tuple[Call, Any]] = []
        returned: list[Call] = []

        def enter(block: Any, args: tuple[Any, ...]) -> None:
            inputs = [each.as_nd_ndarray() if _is_tensor(each) else None for each in args]
            scope = mx.AttrScope(**{_CALL: str(len(self._numbered))}).__enter__()
            self._numbered.append(Call(block, running[-1][0] if running else None, inputs))
            running.append((self._numbered[-1], scope))

        def leave(block: Any, args: tuple[Any, ...], output: Any) -> None:
            call, scope = running.pop()
            scope.__exit__(None, None, None)
            call.outputs, call.returns_one = _tensors_in(output), _is_tensor(output)
            returned.append(call)

        with contextlib.ExitStack() as stack:
            for manager in (
                tracing.leaving_no_mark(root),
                mx.autograd.pause(training),
                mx.AttrScope(),
            ):
                stack.enter_context(manager)
            for _, block in blocks.walk(root):
                block.register_forward_pre_hook(enter)
                block.register_forward_hook(leave)
                if isinstance(block, mx.gluon.SymbolBlock):
                    marked = self._marked_graph(block).to_symbol()
                    block._cached_graph = block._cached_graph[0], marked
            outputs = _tensors_in(root(*arguments))
        if not outputs:
            raise TypeError("it returns no symbol")
        self.calls += returned
        return outputs

    def _graph_of(self, outputs: list[Any]) -> Graph:
        """Names need not be unique, so the calls' tensors are found by making them outputs too."""
        lists = [outputs, *(each for call in self.calls for each in (call.inputs, call.outputs))]
        symbols = [each for tensors in lists for each in tensors if each is not None]
        heads = iter(_simplified(Graph.of(mx.sym.Group(symbols))).heads if symbols else ())
        for tensors in lists:
            tensors[:] = [None if each is None else next(heads) for each in tensors]
        return Graph(outputs)
