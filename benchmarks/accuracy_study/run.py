"""One run of the accuracy study: a net, its training step and its checkpoints."""

from __future__ import annotations

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Iterable
from urllib.parse import quote_plus

from mxnet_dropblock import AdaptiveSchedule, add_dropblock, load_state, save_state

import mxnet as mx
import numpy as np

from . import data
from .nets import load_timm_weights
from .plan import NETS, ROWS, parse_method
from checkpoints import oldest_first

RESULTS = "method", "seed", "protocol", "epochs_done", "rates", "errors", "accuracies"
OVER_LABELLED_PIXELS = {"multi_output": True, "use_ignore": True, "normalization": "valid"}


def views(flat: Any, parameters: list[Any]) -> list[Any]:
    """Cuts a flat array into a piece for each parameter, which has that parameter's shape.

    The pieces are *views*: they share the memory of `flat`.
    """
    ends = np.cumsum([0, *(each.data().size for each in parameters)]).tolist()
    return [flat[a:b].reshape(each.shape) for a, b, each in zip(ends, ends[1:], parameters)]


class Run:
    """A net and its optimizer. Runs with the same seed begin with the same weights.

    These nets are so small that a GPU would be idle between calls. So a run keeps all its weights
    in one array, which a single call updates. Each run also has its own thread, so that several
    runs can overlap on the GPU.

    `protocol` holds the row's name, and the numbers of classes, epochs and steps in an epoch.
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
        self.rates: list[float] = []  # the last DropBlock layer's rate after each epoch
        # This holds the training error and the validation error of each update of the schedule.
        self.errors: list[list[float]] = []
        self.accuracies: dict[str, float] = {}  # the accuracy on each split after the last epoch

        self.net = NETS[self.row.net](protocol["classes"])
        mx.random.seed(seed)
        self.net.initialize(mx.init.Xavier("gaussian", "out", 2), ctx)
        self.net(mx.nd.zeros((1, 3, *self.row.shape), ctx))
        if self.row.is_pretrained:
            load_timm_weights(self.net, pretrained)
        self.plan = parse_method(method)
        self.measure = data.loss if self.plan.by == "loss" else data.error
        try:
            self.layers = self._add_layers()
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"--methods {method!r} in the row {protocol['row']}: {error}"
            ) from None
        self.net.hybridize()
        self.optimizer = mx.optimizer.SGD(momentum=0.9, wd=self.row.weight_decay)

        self.trained = [p for p in self.net.collect_params().values() if p.grad_req != "null"]
        self.weights = mx.nd.zeros(sum(each.data().size for each in self.trained), ctx)
        self.gradients, self.momenta = map(mx.nd.zeros_like, [self.weights] * 2)
        self.views = views(self.weights, self.trained)
        mx.autograd.mark_variables(self.views, views(self.gradients, self.trained))
        # A graph holds the workspace of the thread that ran it, so it must not outlive that thread.
        # Thread-local storage frees the graph when the thread ends.
        self.local = threading.local()
        self.thread = ThreadPoolExecutor(1, initializer=self._make_graph)

    def _add_layers(self) -> list[Any]:
        name, keywords = self.plan.name, self.plan.layer
        if name == "adaptive":
            # With forget=, the method's reference= applies only to the replacement schedule. The
            # first schedule learns its reference as usual.
            first = {"reference": None} if self.plan.forget else {}
            keywords = {"schedule": AdaptiveSchedule(**{**self.plan.schedule, **first}), **keywords}
        elif name == "ramp":
            keywords = {"ramp": self.protocol["epochs"] * self.protocol["steps"], **keywords}
        return [] if name == "nothing" else add_dropblock(self.net, **keywords)

    def _make_graph(self) -> None:
        """Builds this thread's static graph of the net, which reads its weights from `self.views`.

        The graph leaves out a classifier's dense layer, which `step` applies.
        """
        symbol = mx.sym.var("data")
        for block in [self.net] if self.row.segments else list(self.net)[:-1]:
            symbol = block(symbol)
        arrays = {name: each.data() for name, each in self.net.collect_params().items()}
        arrays.update({each.name: view for each, view in zip(self.trained, self.views)})
        self.inputs = [arrays[name] for name in symbol.list_inputs() if name != "data"]
        self.data_index = symbol.list_inputs().index("data")
        others = [i for i in range(len(self.inputs) + 1) if i != self.data_index]
        flags = {"data_indices": [self.data_index], "param_indices": others}
        flags.update(static_alloc=True, static_shape=True)
        self.local.graph = mx.nd.CachedOp(symbol, list(flags.items()))

    def step(self, batch: data.Batch, learning_rate: float) -> Any:
        """Takes one training step, and returns the predicted probability of each class."""
        # The batch's arrays are detached because other runs record their steps on them too.
        x, targets = batch.x.detach(), batch.targets.detach()
        before, after = self.inputs[: self.data_index], self.inputs[self.data_index :]
        with mx.autograd.record():
            y = self.local.graph(*before, x, *after)
            if self.row.segments:
                chances = mx.nd.SoftmaxOutput(y, targets, **OVER_LABELLED_PIXELS)
            else:
                y = mx.nd.FullyConnected(y, *self.views[-2:], num_hidden=self.protocol["classes"])
                chances = mx.nd.SoftmaxOutput(y, targets, grad_scale=1 / len(batch.labels))
        chances.backward()
        self.optimizer.set_learning_rate(learning_rate)
        self.optimizer.update(0, self.weights, self.gradients, self.momenta)
        return chances

    def train_epoch(self, steps: Iterable[tuple[data.Batch, float]]) -> float:
        """Trains for one epoch, and returns the training error, or the loss under by=loss.

        Call this in the run's own thread, which holds the graph. Between epochs, the net's
        parameters hold the weights. They are copied to `self.weights` for the epoch, and back.
        """
        # Each epoch has its own seed, so a resumed run draws the same masks as an unbroken run.
        mx.random.seed(1000 * self.seed + self.epochs_done)
        for each, view in zip(self.trained, self.views):
            each.data().copyto(view)
        done = [(self.step(batch, learning_rate), batch.labels) for batch, learning_rate in steps]
        for each, view in zip(self.trained, self.views):
            view.copyto(each.data())
        self.epochs_done += 1
        chances, labels = zip(*done)
        return self.measure(data.joined(chances), np.concatenate(labels))

    def predict(self, inputs: list[Any]) -> np.ndarray:
        return data.joined(self.net(x).softmax(axis=1) for x in inputs)

    def end_epoch(self, training_error: float, steering: data.Sample, seen: data.Sample) -> None:
        """Updates an adaptive run's schedule as the README does, and notes the last layer's rate.

        The validation error is measured on `steering`. Under by=prediction, the training error is
        measured again on `seen`, which holds some training images.
        """
        plan, (inputs, labels) = self.plan, steering
        if plan.name == "adaptive" and self.epochs_done % plan.every == 0:
            if plan.by == "prediction":
                training_error = self.measure(self.predict(seen.inputs), seen.labels)
            # The images may be sorted by class, so a subset takes evenly spaced images.
            stride = max(len(labels) // (plan.images or len(labels)), 1)
            validation_error = self.measure(self.predict(inputs)[::stride], labels[::stride])
            schedule = self.layers[-1].schedule
            schedule.update(training_error=training_error, validation_error=validation_error)
            self.errors.append([round(training_error, 4), round(validation_error, 4)])
        if self.epochs_done == plan.forget:
            schedule = AdaptiveSchedule(**plan.schedule)
            for layer in self.layers:
                layer.schedule = schedule
        self.rates += [round(layer.rate, 4) for layer in self.layers[-1:]]

    def results(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RESULTS}

    def save(self) -> None:
        """Saves a checkpoint, and deletes the earlier checkpoints.

        The folder is renamed to epoch-N only once all its files are written, so that `resume` never
        finds half a checkpoint.
        """
        partial, earlier = self.folder / "partial", oldest_first(self.folder)
        partial.mkdir(parents=True, exist_ok=True)
        self.net.save_parameters(str(partial / "net.params"))
        mx.nd.save(str(partial / "momenta.params"), self.momenta)
        save_state(self.net, partial / "dropblock.json")
        (partial / "results.json").write_text(json.dumps(self.results()))
        partial.rename(self.folder / f"epoch-{self.epochs_done}")
        for path in earlier:
            shutil.rmtree(path)

    def resume(self) -> None:
        """Restores the run from its newest checkpoint, if it has a checkpoint."""
        for path in oldest_first(self.folder)[-1:]:
            saved = json.loads((path / "results.json").read_text())
            if saved["protocol"] != self.protocol:
                raise ValueError(
                    f"{path} was trained with {saved['protocol']}, not {self.protocol}: "
                    "give another --output"
                )
            vars(self).update(saved)
            if self.accuracies:  # The run has finished, so its weights are not needed.
                return
            self.net.load_parameters(str(path / "net.params"))
            mx.nd.load(str(path / "momenta.params"))[0].copyto(self.momenta)
            load_state(self.net, path / "dropblock.json")
