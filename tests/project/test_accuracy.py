"""The accuracy study's script, on a small net and a few images."""

import importlib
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
    """The script's module. What it sets for a GPU stays out of other tests' processes."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return importlib.import_module("accuracy")


def test_a_resumed_study_ends_as_an_unbroken_one(accuracy, tmp_path):
    write_cifar(tmp_path, 100, "binary", 256)

    def study(name, *options):
        options += ("--depth", 8, "--seeds", 3, "--device", "cpu")
        options += ("--methods", "nothing", "DropBlock")
        paths = "--data", tmp_path, "--output", tmp_path / name
        return run_main(ROOT / "benchmarks/accuracy.py", *paths, "--epochs", 3, *options).stdout

    def weights(name, method):
        return mx.nd.load(str(tmp_path / name / f"{method}-3/epoch-3/net.params"))[
            "4.gamma"
        ].asnumpy()

    assert "After 1 of 3 epochs" in study("broken", "--stop-after", 1)
    assert study("broken") == study("unbroken")
    for method in ("nothing", "DropBlock"):
        assert_same_bits(weights("broken", method), weights("unbroken", method))
    assert (weights("broken", "nothing") != weights("broken", "DropBlock")).any()
    state = json.loads((tmp_path / "broken/DropBlock-3/epoch-3/dropblock.json").read_text())
    assert [(each["position"], each["calls"]) for each in state["layers"].values()] == [
        (6, [5])
    ] * 2
    assert (tmp_path / "broken/accuracy.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(AssertionError, match=r"'epochs': 3.*'epochs': 4.*give another --output"):
        study("broken", "--epochs", 4)


def test_the_manuals_figures_are_those_of_the_results_file(accuracy):
    runs = json.loads((ROOT / "docs/results/accuracy.json").read_text())
    report = accuracy.accuracy_report
    rows = [row for row in report.summary(runs).splitlines() if row.endswith(") |")]
    assert len(rows) == len(accuracy.METHODS)
    for row in rows:
        assert row in (ROOT / "docs/accuracy.md").read_text("utf-8")
    for curves in report.curves_of(runs).values():
        assert curves.shape == (2, 200)
        assert f"{curves[:, -1].mean():.1f}%" in (ROOT / "README.md").read_text("utf-8")


def test_the_net_and_the_learning_rate_are_the_published_ones(accuracy, tmp_path):
    protocol = {"depth": 56, "classes": 100, "epochs": 200, "steps": 390}
    run = accuracy.Run("DropBlock", 1, protocol, tmp_path, mx.cpu())
    assert run.weights.size == 861_428
    assert run.net(mx.sym.var("data")).tojson().count('"Convolution"') == 1 + 54 + 2
    rates = [accuracy.learning_rate(epoch, 200) for epoch in (0.5, 60, 61, 121, 200)]
    assert rates == pytest.approx([0.05, 0.1, 0.02, 0.004, 0.0008])


def test_a_run_takes_the_steps_that_gluon_takes(accuracy, ctx, tmp_path):
    protocol = {"depth": 8, "classes": 4, "epochs": 1, "steps": 3}
    ours, control = (accuracy.Run("DropBlock", 1, protocol, tmp_path, ctx) for _ in range(2))
    x = mx.nd.array(np.random.RandomState(0).randn(8, 3, 32, 32), ctx)
    labels = mx.nd.array(np.arange(8) % 4, ctx)
    ours.thread.submit(ours.train_epoch, [(x, labels, 0.05)] * 3).result()

    options = {"learning_rate": 0.05, "momentum": 0.9, "wd": 5e-4}
    trainer = mx.gluon.Trainer(control.net.collect_params(), "sgd", options)
    control.schedule.follow(trainer)
    for _ in range(3):
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(control.net(x), labels)
        loss.backward()
        trainer.step(8)
    for got, expected in zip(*(run.net.collect_params().values() for run in (ours, control))):
        np.testing.assert_allclose(got.data().asnumpy(), expected.data().asnumpy(), atol=2e-3)


def test_images_are_shifted_flipped_and_turned(accuracy, monkeypatch):
    image, random = np.random.RandomState(0).randint(1, 256, (3, 32, 32)), np.random.RandomState(0)
    bar = np.zeros((500, 3, 32, 32))
    bar[:, :, 15:17] = 1
    rows = accuracy.augment(bar, random)[:, 0].argmax(1)
    slopes = np.degrees(np.arctan((rows[:, 25] - rows[:, 6]) / 19))
    assert 13 < slopes.max() < 18 and -18 < slopes.min() < -13

    monkeypatch.setattr(accuracy, "MOST_DEGREES", 0)
    padded = np.pad(image, ((0, 0), (4, 4), (4, 4)))
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    possible = {crop[..., ::side].tobytes() for crop in crops for side in (1, -1)}
    assert {
        each.tobytes() for each in accuracy.augment(np.stack([image] * 2000), random)
    } == possible
