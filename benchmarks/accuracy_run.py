"""One run of the accuracy study: a net, its training step and its checkpoints."""

from __future__ import annotations

import json
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Iterable
from urllib.parse import quote_plus

from mxnet_dropblock import add_dropblock, load_state, save_state

import mxnet as mx
import numpy as np

from accuracy_nets import load_timm_weights
from accuracy_plan import ROWS, keywords_of

RESULTS = ("method", "seed", "protocol", "layers", "epochs_done", "accuracies", "training_accuracy")


def views(flat: Any, parameters: list[Any]) -> list[Any]:
    """Cut an array into one of each parameter's shape."""
    ends = np.cumsum([0, *(each.data().size for each in parameters)]).tolist()
    return [flat[a:b].reshape(each.shape) for a, b, each in zip(ends, ends[1:], parameters)]


class Run:
    """A net and its optimizer. Runs with one seed begin with the same weights.

    So small a net leaves a GPU idle between calls. So all weights lie in one array, which one call
    updates, and each run has a thread, so that runs can overlap.
    """

    def __init__(
        self,
        method: str,
        seed: int,
        protocol: dict[str, Any],
        output: Path,
        ctx: mx.Context,
        pretrained: Path | None = None,
    ) -> None:
        self.method, self.seed, self.protocol = method, seed, protocol
        self.row = ROWS[protocol["row"]]
        self.folder = output / protocol["row"] / f"{quote_plus(method, '=,')}-{seed}"
        self.epochs_done = 0
        self.accuracies: list[float] = []  # on held-out images, after each epoch that is scored
        self.training_accuracy: float | None = None  # after the last epoch

        self.net = self.row.net(protocol["classes"])
        mx.random.seed(seed)
        self.net.initialize(mx.init.Xavier("gaussian", "out", 2), ctx)
        self.net(mx.nd.zeros((1, 3, self.row.side, self.row.side), ctx))
        if self.row.is_pretrained:
            load_timm_weights(self.net, pretrained)
        keywords = keywords_of(method)
        steps = math.ceil(keywords.pop("rise", 1) * protocol["epochs"] * protocol["steps"])
        try:
            # Without a seed, threads would repeat each other's masks, and a resumed run its own.
            options = {"ramp": steps, "seed": seed}
            self.layers = len(add_dropblock(self.net, **keywords, **options)) if keywords else 0
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"--methods {method!r} in the row {protocol['row']}: {error}"
            ) from None
        self.net.hybridize()
        options = {"momentum": 0.9, "wd": self.row.weight_decay}
        self.trainer = mx.gluon.Trainer(self.net.collect_params(), "sgd", options)

        self.trained = [p for p in self.net.collect_params().values() if p.grad_req != "null"]
        self.weights = mx.nd.zeros(sum(each.data().size for each in self.trained), ctx)
        self.gradients, self.momenta = map(mx.nd.zeros_like, [self.weights] * 2)
        self.views = views(self.weights, self.trained)
        mx.autograd.mark_variables(self.views, views(self.gradients, self.trained))
        # A graph must not outlive the thread that ran it, whose workspace it holds.
        self.local = threading.local()
        self.thread = ThreadPoolExecutor(1, initializer=self._make_graph)

    def _make_graph(self) -> None:
        """Of all but the classifier."""
        symbol = mx.sym.var("data")
        for block in list(self.net)[:-1]:
            symbol = block(symbol)
        arrays = {name: each.data() for name, each in self.net.collect_params().items()}
        arrays.update({each.name: view for each, view in zip(self.trained, self.views)})
        self.inputs = [arrays[name] for name in symbol.list_inputs() if name != "data"]
        self.data_index = symbol.list_inputs().index("data")
        others = [i for i in range(len(self.inputs) + 1) if i != self.data_index]
        flags = {"data_indices": [self.data_index], "param_indices": others}
        flags.update(static_alloc=True, static_shape=True)
        self.local.graph = mx.nd.CachedOp(symbol, list(flags.items()))

    def step(self, x: Any, labels: Any, learning_rate: float) -> None:
        x, labels = x.detach(), labels.detach()  # recording marks them, and other runs share them
        before, after = self.inputs[: self.data_index], self.inputs[self.data_index :]
        with mx.autograd.record():
            features = self.local.graph(*before, x, *after)
            scores = mx.nd.FullyConnected(
                features, *self.views[-2:], num_hidden=self.protocol["classes"]
            )
            loss = mx.nd.SoftmaxOutput(scores, labels, normalization="batch")
        loss.backward()
        self.trainer.set_learning_rate(learning_rate)
        # This also counts the step, for the ramp.
        self.trainer.optimizer.update(0, self.weights, self.gradients, self.momenta)

    def train_epoch(self, steps: Iterable[tuple[Any, Any, float]]) -> None:
        """Call it in the run's thread. Between epochs, the net holds the weights."""
        for each, view in zip(self.trained, self.views):
            each.data().copyto(view)
        for arguments in steps:
            self.step(*arguments)
        for each, view in zip(self.trained, self.views):
            view.copyto(each.data())
        self.epochs_done += 1

    def results(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RESULTS}

    def checkpoints(self) -> list[Path]:
        """The newest comes last."""
        return sorted(self.folder.glob("epoch-*"), key=lambda path: int(path.name[6:]))

    def save(self) -> None:
        """A checkpoint gets its name only once it is whole."""
        partial, earlier = self.folder / "partial", self.checkpoints()
        partial.mkdir(parents=True, exist_ok=True)
        self.net.save_parameters(str(partial / "net.params"))
        mx.nd.save(str(partial / "momenta.params"), self.momenta)
        save_state(self.net, partial / "dropblock.json")
        (partial / "results.json").write_text(json.dumps(self.results()))
        partial.rename(self.folder / f"epoch-{self.epochs_done}")
        for path in earlier:
            shutil.rmtree(path)

    def resume(self) -> None:
        """From the newest checkpoint, if there is one."""
        for path in self.checkpoints()[-1:]:
            saved = json.loads((path / "results.json").read_text())
            if saved["protocol"] != self.protocol:
                raise ValueError(
                    f"{path} was trained with {saved['protocol']}, not {self.protocol}: "
                    "give another --output"
                )
            vars(self).update(saved)
            optimizer, steps = self.trainer.optimizer, self.epochs_done * self.protocol["steps"]
            optimizer.begin_num_update = optimizer.num_update = steps
            self.net.load_parameters(str(path / "net.params"))
            mx.nd.load(str(path / "momenta.params"))[0].copyto(self.momenta)
            load_state(self.net, path / "dropblock.json")
