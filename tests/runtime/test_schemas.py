"""What Python reads from a schema agrees with what MXNet was told."""

from mxnet_dropblock._runtime.schemas import DROPBLOCK, PUBLIC, SCHEMAS

import mxnet as mx
import pytest

FLAGS = dict(use_rate=True, use_share=True, use_counter=True, seed=1, output_mask=True)


@pytest.mark.parametrize(("name", "attributes"), [*((n, {}) for n in PUBLIC), ("Dropblock", FLAGS)])
def test_ports(name, attributes):
    schema, symbol = SCHEMAS[name], getattr(mx.sym, name)(name="op", **attributes)
    inputs = schema.inputs(attributes)
    assert symbol.list_inputs() == [f"op_{port.name}" for port in inputs]
    assert symbol.list_auxiliary_states() == [f"op_{p.name}" for p in inputs if p.role == "setting"]
    assert len(symbol.list_outputs()) == len(schema.visible_outputs(attributes))


def test_giving_each_default_changes_nothing():
    defaults = {name: DROPBLOCK.value({}, name) for name in DROPBLOCK.arguments}
    assert (defaults["p"], defaults["block_size"], defaults["mode"]) == (0.5, 3, "training")
    x, chosen = mx.nd.ones((2, 4, 9, 9)), {"mode": "always", "seed": 1}
    given = mx.nd.GPUDropblock(x, **{**defaults, **chosen})
    assert (given == mx.nd.GPUDropblock(x, **chosen)).min() == 1
