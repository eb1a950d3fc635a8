"""The accuracy study's script, on a small net and a few images."""

import functools
import importlib
import itertools
import json
import os

import mxnet as mx
import numpy as np
import pytest

from support.datasets import write_cifar
from support.helpers import ROOT, assert_same_bits, run_main

pytestmark = pytest.mark.one_path


@pytest.fixture
def accuracy(monkeypatch):
    """The script's module, with the further row "tiny"."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    # What it sets for a GPU stays out of other tests' processes.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    module = importlib.import_module("accuracy")
    row = module.ROWS["short"]
    tiny = row._replace(net=functools.partial(row.net, units=1), epochs=2)
    monkeypatch.setitem(module.ROWS, "tiny", tiny)
    return module


@pytest.fixture
def study(accuracy, tmp_path):
    """Runs the script on 320 training images."""
    write_cifar(tmp_path, 100, "binary", 320)

    def run(name, *options):
        fixed = "--data", tmp_path, "--output", tmp_path / name, "--device", "cpu"
        script = ROOT / "benchmarks/accuracy.py"
        return run_main(script, *fixed, "--rows", "tiny", "--seeds", 3, *options).stdout

    return run


def make_run(accuracy, row, method, folder, ctx=None):
    protocol = {"row": row, "classes": 100, "epochs": 1, "steps": 3}
    return accuracy.Run(method, 1, protocol, folder, ctx or mx.cpu())


def test_a_resumed_study_ends_as_an_unbroken_one(study, tmp_path):
    options = "--screen", "--methods", "nothing", "auto p=0.5"

    def weights(name, method):
        path = tmp_path / name / f"validation/tiny/{method}-3/epoch-2/net.params"
        return mx.nd.load(str(path))["4.gamma"].asnumpy()

    assert "No run has reached" in study("broken", *options, "--stop-after", 1)
    printed = study("broken", *options)
    assert printed == study("unbroken", *options)
    assert "| tiny | `auto p=0.5` | 4 |" in printed
    for method in ("nothing", "auto+p=0.5"):
        assert_same_bits(weights("broken", method), weights("unbroken", method))
    assert (weights("broken", "nothing") != weights("broken", "auto+p=0.5")).any()
    assert (tmp_path / "broken/validation/accuracy-gains.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(AssertionError, match=r"'epochs': 2.*'epochs': 4.*give another --output"):
        study("broken", *options, "--epochs", 4)


@pytest.mark.parametrize(
    ("options", "scored"),
    [(["--screen"], [64, 256]), ([], [7, 320])],  # held out, and then trained on
)
def test_only_a_final_run_is_scored_on_the_test_images(
    accuracy, study, monkeypatch, tmp_path, options, scored
):
    test_file, sizes = tmp_path / "test.bin", []
    test_file.write_bytes(test_file.read_bytes()[: 7 * 3074])
    monkeypatch.setattr(
        accuracy.data, "accuracies", lambda _, split, *__: sizes.append(len(split.labels)) or [0.5]
    )
    study("out", "--methods", "nothing", "--epochs", 1, *options)
    assert sizes == scored


@pytest.mark.parametrize(("count", "sizes"), [(None, (80, 20)), (10, (10, 90)), (95, (80, 20))])
def test_no_validation_image_is_trained_on(accuracy, count, sizes):
    whole = accuracy.images.Split(np.arange(100), np.arange(100))
    training, validation = accuracy.data.hold_out(whole, count)
    assert (len(training.labels), len(validation.labels)) == sizes
    assert sorted([*training.images, *validation.labels]) == list(range(100))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "atuo"], "--methods must begin with one of nothing, auto.*'atuo'"),
        (["--methods", "auto p"], "--methods takes KEY=VALUE.*'auto p'"),
        (["--methods", "nothing p=0.1"], "--methods takes KEY=VALUE.*'nothing p=0.1'"),
        (["--methods", "auto rise=2"], "--methods needs a rise.*'auto rise=2'"),
        (["--methods", "auto p=2"], "--methods 'auto p=2' in the row tiny"),
        (["--methods", "auto size=2"], "--methods 'auto size=2' in the row tiny"),
        (["--rows", "tiny", "tune"], "the row tune needs --weights"),
        (["--rows", "tune", "--weights", __file__], "--weights must be.*test_accuracy.py"),
    ],
)
def test_bad_options_are_refused_before_any_training(study, tmp_path, options, message):
    with pytest.raises(AssertionError, match=message):
        study("out", *options)
    assert not list(tmp_path.glob("out/**/epoch-*"))


def published(name):
    return json.loads((ROOT / f"docs/results/{name}.json").read_text())


def test_the_manuals_figures_are_those_of_the_results_files(accuracy):
    report = accuracy.accuracy_report
    for name, page, scored_on in [
        ("accuracy", "accuracy.md", "test"),
        ("accuracy-screening", "results/accuracy-screening.md", "validation"),
    ]:
        runs = published(name)
        assert {run["protocol"]["scored on"] for run in runs} == {scored_on}
        assert report.comparison(runs).split("\n\n")[2] in (ROOT / "docs" / page).read_text("utf-8")

    runs = published("accuracy-published")
    assert {curves.shape for curves in report.curves_of(runs).values()} == {(2, 200)}
    rows = [row for row in report.summary(runs).splitlines() if row.endswith(") |")]
    assert len(rows) == len(accuracy.ROWS["tang"].methods)
    for row in rows:
        assert row in (ROOT / "docs/results/accuracy-published.md").read_text("utf-8")


def test_the_readmes_figures_are_those_of_the_scripts_default_runs(accuracy):
    report, rows = accuracy.accuracy_report, accuracy.USUAL_ROWS
    cells, readme = report.cells_of(published("accuracy")), (ROOT / "README.md").read_text("utf-8")
    assert {key: [run["seed"] for run in cell] for key, cell in cells.items()} == {
        (row, method): [1, 2] for row in rows for method in accuracy.ROWS[row].methods
    }
    for row in rows:
        plain, auto = (report.last_of(cells[row, method]).mean() for method in ("nothing", "auto"))
        assert f"| {plain:.1f} | {auto:.1f} |" in readme


def test_each_rival_has_its_best_rate_of_the_screening(accuracy):
    runs = [run for run in published("accuracy-screening") if run["protocol"]["row"] == "long"]
    runs.sort(key=lambda run: run["accuracies"][-1])
    best = {run["method"].split()[0]: run["method"] for run in runs}
    assert set(importlib.import_module("accuracy_plan").RIVALS) <= set(best.values())


@pytest.mark.parametrize(
    ("row", "method", "weights", "layers"),
    [
        ("tang", "DropBlock", 861_428, 18),
        ("long", "stochastic-depth", 861_428, 27),
        ("little", "paper", 2_772_020, 12),
        ("vgg", "branches", 9_274_532, 4),
    ],
)
def test_the_nets_are_the_published_ones(accuracy, tmp_path, row, method, weights, layers):
    run = make_run(accuracy, row, method, tmp_path)
    assert (run.weights.size, run.layers) == (weights, layers)


def test_the_learning_rate_is_the_published_one(accuracy):
    shares = [accuracy.learning_rate_share(epoch, 200) for epoch in (0.5, 60, 61, 121, 200)]
    assert shares == pytest.approx([0.5, 1, 0.2, 0.04, 0.008])


def test_each_pretrained_array_reaches_its_layer(accuracy, tmp_path):
    nets = importlib.import_module("accuracy_nets")
    net = nets.resnet18(2)
    net.initialize()
    net(mx.nd.zeros((1, 3, 32, 32)))
    # A file may hold its arrays in any order, but timm makes them in the model zoo's.
    pairs = [("conv1", "bn1")]
    for stage, unit in itertools.product((1, 2, 3, 4), (0, 1)):
        inner = [("conv1", "bn1"), ("conv2", "bn2"), ("downsample.0", "downsample.1")]
        for pair in inner[: 3 if stage > 1 and unit == 0 else 2]:
            pairs.append([f"layer{stage}.{unit}.{each}" for each in pair])
    kinds = "weight", "bias", "running_mean", "running_var"
    names = [n for conv, bn in pairs for n in (f"{conv}.weight", *(f"{bn}.{k}" for k in kinds))]
    parameters, entries, data = list(net[0].collect_params().values()), {}, bytearray()
    for number, (name, parameter) in enumerate(zip(names, parameters)):
        start = len(data)
        data += np.full(parameter.shape, number, "<f4").tobytes()
        place = {"data_offsets": [start, len(data)]}
        entries[name] = {"dtype": "F32", "shape": parameter.shape, **place}
    header, path = json.dumps(entries, sort_keys=True).encode(), tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    nets.load_timm_weights(net, path)
    values = [np.unique(each.data().asnumpy()).tolist() for each in parameters]
    assert values == [[number] for number in range(100)]


def test_a_run_takes_the_steps_that_gluon_takes(accuracy, ctx, tmp_path):
    ours, control = (make_run(accuracy, "tiny", "auto p=0.3", tmp_path, ctx) for _ in range(2))
    x = mx.nd.array(np.random.RandomState(0).randn(8, 3, 32, 32), ctx)
    labels = mx.nd.array(np.arange(8) % 4, ctx)
    ours.thread.submit(ours.train_epoch, [(x, labels, 0.05)] * 3).result()

    control.trainer.set_learning_rate(0.05)
    for _ in range(3):
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(control.net(x), labels)
        loss.backward()
        control.trainer.step(8)
    for got, expected in zip(*(run.net.collect_params().values() for run in (ours, control))):
        np.testing.assert_allclose(got.data().asnumpy(), expected.data().asnumpy(), atol=2e-3)


def test_images_are_shifted_flipped_and_turned(accuracy, monkeypatch):
    image, random = np.random.RandomState(0).randint(1, 256, (3, 32, 32)), np.random.RandomState(0)
    bar = np.zeros((500, 3, 32, 32))
    bar[:, :, 15:17] = 1
    rows = accuracy.data.augment(bar, random)[:, 0].argmax(1)
    slopes = np.degrees(np.arctan((rows[:, 25] - rows[:, 6]) / 19))
    assert 13 < slopes.max() < 18 and -18 < slopes.min() < -13

    monkeypatch.setattr(accuracy.data, "MOST_DEGREES", 0)
    padded = np.pad(image, ((0, 0), (4, 4), (4, 4)))
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    possible = {crop[..., ::side].tobytes() for crop in crops for side in (1, -1)}
    assert {
        each.tobytes() for each in accuracy.data.augment(np.stack([image] * 2000), random)
    } == possible
