"""The graph type that the passes share."""

from mxnet_dropblock._graph.graph import Graph, Node, Output

import mxnet as mx

from support.nets import small_resnet

X = mx.sym.var("x")


def test_a_symbol_comes_back_as_it_was():
    loop = mx.sym.contrib.foreach(
        lambda step, _: (2 * step, []), small_resnet(1, "BasicBlock")(X), []
    )
    assert Graph.of(loop[0]).to_symbol().tojson() == loop[0].tojson()


def test_a_deep_graph_needs_no_deep_stack():
    symbol = X
    for _ in range(3000):
        symbol = mx.sym.relu(symbol)
    assert len(Graph.of(symbol).nodes()) == 3001


def test_replacing_an_output_reaches_every_consumer_and_head():
    middle = mx.sym.relu(X, name="middle")
    graph = Graph.of(mx.sym.Group([middle, mx.sym.elemwise_add(middle, middle, name="sum")]))
    x, relu, total = graph.nodes()
    assert graph.consumers() == {x: [relu], relu: [total], total: []}
    graph.replace({Output(relu): Output(Node("negative", "minus", inputs=[Output(x)]))})
    assert [y.asscalar() for y in graph.to_symbol().eval(x=mx.nd.ones(1))] == [-1, -2]
