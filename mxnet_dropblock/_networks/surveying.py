"""Obtains a model's graph, and works out which Gluon block or Symbol each node comes from.

A Gluon net is *traced* for this: its code is run on symbols in place of arrays.
"""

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
    """One call of a Gluon block during a trace.

    The call's tensors are symbols while the trace runs. `Survey._graph_of` then replaces them with
    the matching `Output` objects of the graph.
    """

    block: Any
    parent: Call | None  # the call whose code made this call
    inputs: list[Any]  # the arguments, with None for each that is not a single tensor
    outputs: list[Any] = field(default_factory=list)
    given: list[Any] = field(default_factory=list)  # every tensor in the arguments, even if nested
    returns_one: bool = False  # whether the block returned a single tensor that is not in a list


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
    """Returns the symbol of a *holder*, which is a Symbol or a SymbolBlock."""
    return holder if isinstance(holder, mx.sym.Symbol) else holder._cached_graph[1]


def _simplified(graph: Graph) -> Graph:
    """Removes the nodes that AMP and the portable path add, which would hide the graph's structure.

    The graph is changed in place and returned.
    """
    for node in graph.dropblock_nodes():
        portable_form.make_full(node)
    casts = [node for node in graph.nodes() if node.op in ("amp_cast", "amp_multicast")]
    graph.replace({Output(n, at): each for n in casts for at, each in enumerate(n.inputs)})
    return graph


def _calls_to_try(block: Any) -> Iterator[tuple[bool, Callable[[], list[Any]]]]:
    """Yields the calls with which to try tracing a block, the best first.

    Each item tells whether to run in training mode, and holds a function that makes the arguments.
    The optional arguments are tried too, because a detector may need its labels in training.
    """
    for training in (True, False):
        if getattr(block, "_in_format", None):
            yield training, functools.partial(tracing.arguments_as_before, block)
        for with_optional in (False, True):
            yield training, functools.partial(tracing.arguments_by_signature, block, with_optional)


def _kind_of_units(block: Any) -> Any:
    """Returns the key by which `_chains_in` groups Gluon blocks.

    For a sequential container whose children all have one class, and have children of their own,
    the key is that class. Any other block is its own key, so it is grouped with no other block.
    """
    is_container = isinstance(block, (nn.Sequential, nn.HybridSequential))
    kinds = {type(each) if each._children else None for each in block} if is_container else set()
    return kinds.pop() or block if len(kinds) == 1 else block


def _chains_in(block: Any) -> Iterator[list[Any]]:
    """Yields the block's children in *chains*, which are lists of blocks to be traced in sequence.

    Three or more containers in a row that hold units of one class are taken for a backbone's
    stages, and make one chain. Every other child is a chain of its own.
    """
    for _, group in itertools.groupby(
        (each for _, each in blocks.children_of(block)), _kind_of_units
    ):
        alike = list(group)
        yield from [alike] if len(alike) > 2 else ([each] for each in alike)


class Survey:
    """The graph of a Gluon block or a Symbol, with the source of each node.

    If a net cannot run on symbols as a whole, its largest parts that can are traced separately, and
    their graphs lie side by side in `graph`.

    A node's source is worked out from the tensors that each call takes and returns. The survey does
    not label the nodes with an attribute, because MXNet hands a node's attributes to its operator,
    which may refuse them.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.calls: list[Call] = []  # the blocks' calls, in the order in which they returned
        self.failure: str | None = None  # why the model could not be traced as a whole
        self.is_training = True  # whether every part was traced in training mode
        self.paths: ByIdentity[str] = ByIdentity()
        # Each call has two events: one with False when it starts, and one with True on its return.
        self._events: list[tuple[Call, bool]] = []
        self._makers: dict[Node, Call | None] = {}  # the innermost call that made each node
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
        """Returns the innermost call that made the node.

        The result is None for a node that comes from the graph of a Symbol or a SymbolBlock.
        """
        return None if self.origin_of(node) else self._makers.get(node)

    def origin_of(self, node: Node) -> tuple[Any, int] | None:
        """Returns the Symbol or SymbolBlock whose graph holds the node, and the node's index there.

        The result is None for a variable, and for a node that a Gluon block's code made.
        """
        return None if node.is_variable else self._origins.get(node)

    def path_of(self, node: Node) -> str | None:
        """Returns the path of the Gluon block whose code made the node, or whose graph holds it.

        The result is None if there is no such block, or if the node is in the graph of a model that
        is itself a Symbol or a SymbolBlock.
        """
        call, origin = self.call_of(node), self.origin_of(node)
        if origin:
            return None if origin[0] is self.model else self.paths[origin[0]]
        return self.paths[call.block] if call else None

    def name_of(self, node: Node) -> str:
        """Returns the name by which ``after=`` knows the node.

        That is the path of the child block whose code made the node. Any other node, such as one in
        a Symbol or a SymbolBlock, goes by its own name.
        """
        return (not self.origin_of(node) and self.path_of(node)) or node.name

    def _trace_parts(self, chain: list[Any]) -> list[Any]:
        """Traces a chain of blocks, or else its largest parts that run, and returns the outputs.

        If no call of the chain works, a chain of several blocks is split into single blocks, and a
        single block into its children. The first such failure is kept in `failure`.
        """
        errors = []
        for training, make_arguments in _calls_to_try(chain[0]):
            try:
                outputs = self._trace(chain, training, make_arguments())
            except Exception as error:  # A block that needs arrays may raise any error.
                errors.append(error)
            else:
                self.is_training &= training
                return outputs
        # Report the error of the plainest call: in prediction mode, without the optional arguments.
        plainest = errors[-2]
        self.failure = self.failure or f"{type(plainest).__name__}: {plainest}".splitlines()[0]
        parts = _chains_in(chain[0]) if len(chain) == 1 else ([each] for each in chain)
        return [tensor for part in parts for tensor in self._trace_parts(part)]

    def _trace(self, chain: list[Any], training: bool, arguments: list[Any]) -> list[Any]:
        """Runs each block of the chain on the output of the block before, and returns the outputs.

        Hooks note the start and the return of every call. The survey keeps the calls only if the
        whole chain succeeds.
        """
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
            raise TypeError("the Gluon block returns no symbol")
        self._events += events
        self.calls += [call for call, has_returned in events if has_returned]
        return outputs

    def _graph_of(self, outputs: list[Any]) -> Graph:
        """Returns the graph of the traced `outputs`, and works out the source of each node.

        It also replaces the symbols in each `Call` with `Output` objects. A symbol's node cannot be
        found by its name, because names need not be unique. So all the calls' tensors are made
        outputs (*heads*) of one larger graph, where each is found by its position.
        """
        lists = [outputs, *(each for c in self.calls for each in (c.inputs, c.outputs, c.given))]
        symbols = [each for tensors in lists for each in tensors if each is not None]
        whole = Graph.of(mx.sym.Group(symbols)) if symbols else Graph([])

        def share_out_heads() -> None:
            """Replaces each tensor in `lists` with the head of the graph that stands for it."""
            heads = iter(whole.heads)
            for tensors in lists:
                tensors[:] = [None if each is None else next(heads) for each in tensors]

        share_out_heads()
        for call, has_returned in self._events:
            self._attribute(call, has_returned)
        _simplified(whole)
        share_out_heads()  # Simplifying may have replaced some of the heads.
        return Graph(outputs)

    def _attribute(self, call: Call, has_returned: bool) -> None:
        """Notes which call made the nodes that are first seen as `call` starts or returns.

        The events must be given in the order of the trace. When a call starts, any new node that
        leads to its arguments was made by the parent call. When a call returns, any new node that
        leads to its outputs was made by the call itself.
        """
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
        """Finds the original, in a SymbolBlock's graph, of each node that the block's call made.

        Calling a SymbolBlock on symbols copies its graph, and `made` holds the call's new nodes.
        The graph and the copy are walked in step, from their outputs back to their inputs.
        """
        graph, pending = Graph.of(symbol_of(call.block)), []
        indices = {node: index for index, node in enumerate(graph.nodes())}
        for at, (head, *_) in enumerate(graph.heads):
            # The head's copy is usually the call's output. But a subclass may compute more from the
            # graph's outputs, so the other new nodes are searched too.
            nodes = [*(each.node for each in call.outputs[at : at + 1]), *made]
            pending += [(n, head) for n in nodes if (n.op, n.name) == (head.op, head.name)][:1]
        while pending:
            copy, node = pending.pop()
            if not node.is_variable and copy not in self._origins:
                self._origins[copy] = call.block, indices[node]
                pending += [(a.node, b.node) for a, b in zip(copy.inputs, node.inputs)]
