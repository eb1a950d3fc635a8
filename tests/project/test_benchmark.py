"""The benchmark runs and reports. Its times are not judged here."""

import importlib
import json
import statistics

import numpy as np
import pytest

from support.helpers import ROOT, gluoncv_module, run_python

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # more would wait for cores that other tests hold


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    return importlib.import_module("networks_report")


@pytest.fixture
def timing(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    return importlib.import_module("timing")


@pytest.mark.one_path
def test_a_small_run_writes_the_page_and_the_chart(ctx, tmp_path):
    device = ctx.device_type
    only = "tiny|(inference.*|cliff.*rate.*|kind count 1.*|(grid|peers) .*.2048.7.7) float16"
    run_python(
        *(ROOT / "benchmarks/speed/operators.py", "--device", device, "--output", tmp_path),
        *("--shrink", 128, "--only", only, "--torch-python", ""),
        environment=ONE_THREAD,
    )
    page = (tmp_path / f"speed-{device}.md").read_text(encoding="utf-8")
    for title in ("Summary", "Both passes beside", "Every shape", "Hard cases", "Other kinds"):
        assert f"## {title}" in page
    assert (tmp_path / f"speed-{device}.png").read_bytes().startswith(b"\x89PNG")
    rows = json.loads((tmp_path / f"speed-{device}.json").read_text())["rows"]
    assert all(0 < low <= mid <= high for row in rows for low, mid, high in row["timings"].values())


@pytest.mark.one_path
def test_a_run_on_networks_keeps_the_other_settings(ctx, tmp_path):
    earlier = json.loads((ROOT / "docs/results/speed-networks.json").read_text()).popitem()[1]
    (tmp_path / "speed-networks.json").write_text(json.dumps({"earlier": earlier}))
    only = "eight|addition.*float16"
    run_python(
        *(ROOT / "benchmarks/speed/networks.py", "--device", ctx.device_type, "--output", tmp_path),
        *("--shrink", 16, "--only", only, "--torch-python", ""),
        environment=ONE_THREAD,
    )
    runs = json.loads((tmp_path / "speed-networks.json").read_text())
    assert runs.pop("earlier") == earlier
    (row,) = runs.popitem()[1]["rows"]
    assert all(0 < low <= mid <= high for low, mid, high in row["timings"].values())
    assert row["label"] in (tmp_path / "speed-networks.md").read_text(encoding="utf-8")
    assert (tmp_path / "speed-networks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.one_path
def test_a_run_at_default_settings_gives_the_mean_and_range_of_copies(ctx, tmp_path):
    device = ctx.device_type
    run_python(
        *(ROOT / "benchmarks/speed/steps.py", "--device", device, "--output", tmp_path),
        *("--shrink", 32, "--only", "CIFAR.*float32"),
        environment=ONE_THREAD,
    )
    (row,) = json.loads((tmp_path / f"speed-steps-{device}.json").read_text())["rows"]
    ours = row["ratios"]["ceiling"]
    low, _, high = sorted(ours["copies"])
    assert row["rounds"] >= 3 and low <= ours["mean"] <= high
    cell = f"{ours['mean']:.3f} ± {ours['error']:.3f}, {low:.3f} to {high:.3f} |\n"
    assert cell in (tmp_path / f"speed-steps-{device}.md").read_text("utf-8")


def test_a_run_of_the_ways_of_calling_writes_its_paths_table(tmp_path):
    run_python(
        *(ROOT / "benchmarks/speed/calls.py", "--device", "cpu", "--output", tmp_path),
        *("--only", "operator"),
    )
    ((path, results),) = json.loads((tmp_path / "speed-calls-cpu.json").read_text()).items()
    ratio = results["rows"][0]["states"]["training, ceiling"]["ratio"]
    page = (tmp_path / "speed-calls-cpu.md").read_text("utf-8")
    assert f"## The {path}" in page and f"| eager |  | {ratio:.2f} |" in page


@pytest.mark.one_path
@pytest.mark.parametrize("ratio", [0.8, 1.0, 1.02])
def test_a_ratio_is_found_through_drift_and_stalls(timing, ratio):
    random = np.random.default_rng(0)
    drift = random.uniform(1, 2, (200, 1))
    plain, ours = drift * random.lognormal(0, 0.04, (2, 200, 3))
    ours[7, 0] *= 1000
    found = timing.compare(ratio * ours, plain)
    assert found["error"] == pytest.approx(0.04 * np.sqrt(2 / 600), rel=0.25)
    assert found["mean"] == pytest.approx(ratio, rel=3 * found["error"])


@pytest.mark.one_path
def test_the_readmes_figures_are_those_of_the_results_file():
    rows = json.loads((ROOT / "docs/results/speed-steps-gpu.json").read_text())["rows"]
    readme = (ROOT / "README.md").read_text("utf-8")
    for variant, name in ("rate 0", "0"), ("ceiling", "`p`"):
        means = [row["ratios"][variant]["mean"] for row in rows]
        average, worst = statistics.geometric_mean(means) - 1, max(means) - 1
        assert f"| {name} | {average:.1%} | {worst:.1%} |" in readme
    portable = json.loads((ROOT / "docs/results/speed-steps-gpu-portable.json").read_text())["rows"]
    added = [row["ratios"]["ceiling"]["mean"] - 1 for row in portable]
    assert f"added {100 * min(added):.0f} to {max(added):.0%} to a step" in readme


@pytest.mark.one_path
def test_the_page_of_networks_is_that_of_the_results_file(report, tmp_path):
    runs = json.loads((ROOT / "docs/results/speed-networks.json").read_text())
    page = (ROOT / "docs/results/speed-networks.md").read_text("utf-8")
    assert report.write(runs, tmp_path) == page


@pytest.mark.one_path
@pytest.mark.parametrize(("control", "ratio"), [(100.9, 2), (101.1, None), (98.9, None)])
def test_a_ratio_is_given_only_beside_a_steady_control(report, control, ratio):
    times = {"plain training": [100], "control training": [control], "auto training": [200]}
    assert report.over_plain({"timings": times}, "auto", "training") == ratio
    assert report.over_plain({"timings": times}, "control", "training") == control / 100


@pytest.mark.one_path
def test_rounds_are_added_until_the_times_settle(timing):
    def verdicts_asked(verdicts):
        asked = []
        judge = lambda timings: asked.append(timings) or verdicts[len(asked) - 1]  # noqa: E731
        timing.race({"idle": timing.Contestant(list, 1)}, list, 1e-5, 3, judge)
        return len(asked)

    assert verdicts_asked([False, False, True]) == 3
    assert verdicts_asked([False] * 99) == 10  # after each of rounds 3 to 12


@pytest.mark.slow
@pytest.mark.one_path
def test_a_sample_of_the_zoos_gives_the_manuals_rows(tmp_path):
    only = "mobilenetv2_0.25|vgg13$|cifar_wide|small_v1_c|yolo3_mob|ssd_300_mob|r2plus1d"
    gluoncv_module("model_zoo")
    page, path = tmp_path / "zoo.md", {"PYTHONPATH": str(ROOT)}  # GluonCV needs SciPy
    run_python(ROOT / "benchmarks/zoo/check.py", "--only", only, "--output", page, environment=path)
    rows = [row for row in page.read_text("utf-8").splitlines() if "`" in row and row[0] == "|"]
    assert len(rows) == only.count("|") + 1
    assert set(rows) <= set((ROOT / "docs/results/zoo.md").read_text("utf-8").splitlines())
