"""Ramps on the workers of a dist_sync kvstore."""

import pytest

WORKER = """
import sys
import mxnet_dropblock, mxnet as mx
from support.ramps import *
from support.worker import fetch_first_weights
options = dict(FROZEN, begin_num_update=1)
if sys.argv[1] == "module":
    module = mx.mod.Module(symbol_with(probe()), label_names=None)
    module.bind([("data", SHAPE)])
    module.init_params(mx.init.Constant(1 / 8))
    module.init_optimizer("dist_sync", optimizer_params=options)
    rates = run_batches(module, [None] * 3)
else:
    net, on_servers = build(probe()), sys.argv[1] == "servers"
    trainer = gluon.Trainer(net.collect_params(), "sgd", options, "dist_sync", None, on_servers)
    fetch_first_weights(trainer)
    rates = train(net, trainer, 3)
assert rates == [0.1, 0.2, 0.3], rates
mx.nd.waitall()  # or MXNet may hang at exit
sys.stdout.write("done ")
"""


@pytest.mark.one_path
@pytest.mark.parametrize("updater", ["servers", "workers", "module"])
def test_each_worker_counts_its_own_steps(run_on_workers, updater):
    assert run_on_workers("-c", WORKER, updater).split() == ["done"] * 2
