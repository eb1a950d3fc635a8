"""The accuracy study's script, on a small net and a few images."""

import importlib
import itertools
import json
import os
import re

from mxnet_dropblock import AdaptiveSchedule

import mxnet as mx
import numpy as np
import pytest
from PIL import Image

from support.datasets import write_cifar
from support.helpers import ROOT, assert_same_bits, run_main
from support.steering import shares_after

pytestmark = pytest.mark.one_path


@pytest.fixture
def accuracy(monkeypatch):
    """The script's module, with the further row "tiny"."""
    for folder in ("examples", "benchmarks"):
        monkeypatch.syspath_prepend(ROOT / folder)
    # What it sets for a GPU stays out of other tests' processes.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    module = importlib.import_module("accuracy_study.study")
    monkeypatch.setitem(module.ROWS, "tiny", module.ROWS["resnet8-40k"]._replace(epochs=2))
    return module


@pytest.fixture
def study(accuracy, tmp_path):
    """Runs the script on 320 images, of which it trains on 256."""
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
    options = "--screen", "--methods", "nothing", "ramp p=0.5"

    def weights(name, method):
        path = tmp_path / name / f"tiny/{method}-3/epoch-2/net.params"
        return mx.nd.load(str(path))["4.gamma"].asnumpy()

    assert "No run has reached" in study("broken", *options, "--stop-after", 1)
    printed = study("broken", *options)
    assert printed == study("unbroken", *options) == study("broken", *options)
    assert re.search(r"tiny \| `ramp p=0.5` .* 0.500 ", printed) and "test" not in printed
    for method in ("nothing", "ramp+p=0.5"):
        assert_same_bits(weights("broken", method), weights("unbroken", method))
    assert (weights("broken", "nothing") != weights("broken", "ramp+p=0.5")).any()
    assert (tmp_path / "broken/accuracy.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(AssertionError, match=r"'epochs': 2.*'epochs': 4.*give another --output"):
        study("broken", *options, "--epochs", 4)


def test_the_other_data_sets_train(study, tmp_path):
    (tmp_path / "ten").mkdir()
    write_cifar(tmp_path / "ten", 10, "binary", 320)
    classes = np.arange(36 * 48, dtype=np.uint8).reshape(36, 48) % 48 // 4
    for part, number in itertools.product(("train", "val", "test"), range(8)):
        for folder, pixels in {
            part: np.dstack([20 * classes] * 3),
            f"{part}annot": classes,
        }.items():
            (tmp_path / "scenes" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / f"scenes/{folder}/{number}.png")
    options = "--cifar10", tmp_path / "ten", "--camvid", tmp_path / "scenes", "--epochs", 1
    study(
        "out", *options, "--rows", "resnet20-cifar10", "camvid-367", "--methods", "adaptive by=loss"
    )
    runs = json.loads((tmp_path / "out/accuracy.json").read_text())
    assert [(run["protocol"]["classes"], len(run["errors"])) for run in runs] == [(11, 1), (2, 1)]


def test_a_segmenters_two_figures_leave_out_pixels_with_no_label(accuracy):
    labels, first = np.array([[0, 0, 0, 1, -1]]), np.array([[0.9, 0.8, 0.4, 0.3, 1]])
    chances = np.stack([first, 1 - first], axis=1)
    assert accuracy.data.error(chances, labels) == pytest.approx(1 - (2 / 3 + 1 / 2) / 2)
    assert accuracy.data.loss(chances, labels) == pytest.approx(-np.log(0.9 * 0.8 * 0.4 * 0.7) / 4)


def test_a_label_moves_with_its_pixel(accuracy):
    random = np.random.RandomState(0)
    labels = random.randint(-1, 11, (4, 24, 32)).astype(np.int8)
    pixels = np.stack([20 * (labels.astype(np.uint8) + 1)] * 3, axis=1)
    moved = accuracy.data.augment_scenes(pixels, labels, random)
    assert (moved.images == 20 * (moved.labels[:, None] + 1)).all()
    assert (moved.labels != labels).mean() > 0.5


@pytest.mark.filterwarnings("ignore:.*none of its layers has trained")
def test_the_schedule_gets_the_two_errors_as_the_method_says(accuracy, tmp_path):
    def run_for(method, epochs):
        run, inputs = make_run(accuracy, "tiny", method, tmp_path), [mx.nd.ones((2, 3, 32, 32))]
        predicted = run.net(inputs[0]).asnumpy().argmax(1)
        steering, seen = (accuracy.data.Sample(inputs, predicted + off) for off in ([0, 1], 0))
        for run.epochs_done in range(1, epochs + 1):
            run.end_epoch(0.125, steering, seen)
        return run

    run = run_for("adaptive every=2 forget=7 goal=0.5 reference=1", 12)
    assert run.errors == [[0.125, 0.5]] * 6 and run.rates == [0] * 11 + [0.15]
    assert run_for("adaptive by=prediction", 1).errors == [[0, 0.5]]


@pytest.mark.parametrize(("count", "sizes"), [(500, [80, 10, 10]), (10, [10, 10, 80])])
def test_no_image_is_in_two_splits(accuracy, count, sizes):
    whole = accuracy.images.Split(np.arange(100), np.arange(100))
    *splits, _ = accuracy.data.divide(whole, None, accuracy.ROWS["tiny"]._replace(images=count))
    assert [len(each.labels) for each in splits] == sizes
    assert sorted(np.concatenate([each.images for each in splits])) == list(range(100))


def test_each_untidy_row_changes_only_its_own_splits(accuracy):
    def splits(row, classes):
        labels = (np.arange(10_000) % classes).astype(np.uint8)
        pixels = np.random.RandomState(0).randint(256, size=(10_000, 3, 4, 4), dtype=np.uint8)
        pixels[:, 0, 0, 0] = labels
        whole = accuracy.images.Split(pixels, labels)
        return accuracy.data.divide(whole, whole, accuracy.ROWS[f"resnet8-{row}"])

    def true_labels(split):
        return split.images[:, 0, 0, 0]

    training, *held_out = splits("imbalanced", 10)
    counts = np.bincount(training.labels)
    assert counts == pytest.approx(800 * 50 ** -(np.arange(10) / 9), abs=25)
    assert all(np.ptp(np.bincount(each.labels)) < 50 for each in held_out)

    wrong = [(each.labels != true_labels(each)).mean() for each in splits("wrong-labels", 10)]
    assert wrong == pytest.approx([0.27, 0, 0, 0], abs=0.02)

    training, *held_out = splits("camera", 10)
    assert all(each.images.std() < 0.5 * training.images.std() for each in held_out)

    training, *held_out = splits("groups", 100)
    for each in held_out:
        assert set(true_labels(each)).isdisjoint(true_labels(training))
        assert set(each.labels) == set(training.labels) == set(range(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "atuo"], "--methods must begin with one of nothing, adaptive.*'atuo'"),
        (["--methods", "bare p"], "--methods takes KEY=VALUE.*'bare p'"),
        (["--methods", "nothing p=0.1"], "--methods takes KEY=VALUE.*'nothing p=0.1'"),
        (["--methods", "adaptive every=0"], "--methods needs whole numbers.*every=0"),
        (["--methods", "adaptive by=iou"], "--methods takes by=error, by=loss or .*by=iou"),
        (["--methods", "bare p=2"], "--methods 'bare p=2' in the row tiny"),
        (["--methods", "bare size=2"], "--methods 'bare size=2' in the row tiny"),
        (["--rows", "tiny", "camvid-48"], "a row needs --camvid"),
        (["--rows", "camvid-48", "--camvid", ROOT], r"--camvid must hold train/\*.png"),
        (["--rows", "tiny", "pretrained-1k"], "a pretrained row needs --weights"),
        (["--rows", "pretrained-1k", "--weights", __file__], "--weights must be.*test_accuracy.py"),
    ],
)
def test_bad_options_are_refused_before_any_training(study, tmp_path, options, message):
    with pytest.raises(AssertionError, match=message):
        study("out", *options)
    assert not list(tmp_path.glob("out/**/epoch-*"))


def test_the_manuals_figures_are_those_of_the_results_file(accuracy):
    def page(name):
        return (ROOT / name).read_text("utf-8")

    report, plan = accuracy.report, importlib.import_module("accuracy_study.plan")
    cells = report.cells_of(json.loads(page("docs/results/accuracy.json")))
    assert report.summary(cells) in page("docs/accuracy.md")
    assert report.table(cells, "validation") in page("docs/results/accuracy-screening.md")

    def gain(row, method="adaptive"):
        return report.gain(cells, row, method, "test")

    text = " ".join(page("docs/accuracy.md").split())
    assert f"gained {np.mean(list(map(gain, plan.OVERFIT))):.2f} points on average" in text
    differing = *plan.IMBALANCED, *plan.OTHER_CAMERA, *plan.OTHER_GROUPS
    assert f"a loss of {-min(map(gain, differing)):.2f} points" in text
    assert f"lost at most {-min(map(gain, plan.UNDERFIT)):.2f} points" in text
    mixed = (gain(row, plan.BY_PREDICTION) for row in ("wrn-mixup", "resnet20-mixup"))
    assert "gave {:+.2f} with the WRN-16-4, and {:+.2f} with".format(*mixed) in text
    ramps = (gain("resnet20-wrong-labels", f"ramp p={p}") for p in (0.1, 0.2))
    assert "gained {:.2f} with `p=0.1`, and {:.2f} with".format(*ramps) in text
    channels = gain("resnet56-40k", "ramp p=0.05 axes=2,3 normalize=expected")
    assert f"{channels:.2f} with a ramp to 0.05" in text
    for method in ("adaptive by=loss", *plan.AS_SCRIPTS_DO):
        rows = "resnet20-10k", "resnet8-imbalanced", "camvid-367", "camvid-48"
        gains = (gain(row, method) for row in rows)
        assert " | ".join("not run" if g is None else f"{g:+.2f}" for g in gains) in text
    for row in (*plan.OVERFIT, *plan.IMBALANCED):
        means = (
            report.percent(cells[row, each], "test").mean() for each in ("nothing", "adaptive")
        )
        assert "| {:.1f} | {:.1f} |".format(*means) in page("README.md")


@pytest.mark.filterwarnings("ignore:.*none of its layers has trained")
def test_the_published_rates_are_those_that_todays_rule_chooses():
    runs = json.loads((ROOT / "docs/results/accuracy.json").read_text("utf-8"))
    steered = [run for run in runs if run["method"] == "adaptive"]
    for run in steered:
        rates = 0.3 * np.array(shares_after(AdaptiveSchedule(), run["errors"]))
        np.testing.assert_allclose(rates, run["rates"], atol=1e-3, err_msg=run["protocol"]["row"])
    assert len(steered) >= 44


@pytest.mark.parametrize(
    ("row", "method", "weights", "layers"),
    [
        ("resnet56-40k", "adaptive", 861_428, 36),
        ("wrn-10k", "ramp recipe=paper", 2_772_020, 12),
        ("vgg11-10k", "bare", 9_274_532, 4),
    ],
)
def test_the_nets_are_the_usual_ones(accuracy, tmp_path, row, method, weights, layers):
    run = make_run(accuracy, row, method, tmp_path)
    assert (run.weights.size, len(run.layers)) == (weights, layers)


def test_the_learning_rates(accuracy):
    def rates(row, *epochs):
        return [accuracy.ROWS[row].learning_rate_at(epoch, 200) for epoch in epochs]

    assert rates("resnet56-40k", 0.5, 60, 61, 121, 200) == pytest.approx(
        [0.05, 0.1, 0.02, 0.004, 0.0008]
    )
    assert rates("wrn-10k", 100, 200) == pytest.approx([0.05, 0])


def test_each_pretrained_array_reaches_its_layer(accuracy, tmp_path):
    nets = importlib.import_module("accuracy_study.nets")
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
    ours, control = (
        make_run(accuracy, "tiny", "ramp p=0.3 seed=1", tmp_path, ctx) for _ in range(2)
    )
    x = mx.nd.array(np.random.RandomState(0).randn(8, 3, 32, 32), ctx)
    labels = mx.nd.array(np.arange(8) % 4, ctx)
    batch = accuracy.data.Batch(x, labels, labels.asnumpy())
    ours.thread.submit(ours.train_epoch, [(batch, 0.05)] * 3).result()

    settings = {"learning_rate": 0.05, "momentum": 0.9, "wd": 5e-4}
    trainer = mx.gluon.Trainer(control.net.collect_params(), "sgd", settings)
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
