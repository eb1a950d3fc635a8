"""The benchmark runs and reports. Its times are not judged here."""

import json

from helpers import ROOT, run_python


def test_a_small_run_writes_the_page_and_the_chart(ctx, tmp_path):
    device = ctx.device_type
    only = "tiny|(inference.*|cliff.*rate.*|(grid|peers) .*.2048.7.7) float16"
    run_python(
        *(ROOT / "benchmarks/speed.py", "--device", device, "--output", tmp_path),
        *("--shrink", 32, "--only", only, "--torch-python", ""),
    )
    page = (tmp_path / f"speed-{device}.md").read_text(encoding="utf-8")
    for title in ("Targets", "Both passes beside the peers", "Every shape", "Hard cases"):
        assert f"## {title}\n" in page
    assert (tmp_path / f"speed-{device}.png").read_bytes().startswith(b"\x89PNG")
    rows = json.loads((tmp_path / f"speed-{device}.json").read_text())["rows"]
    assert all(0 < low <= mid <= high for row in rows for low, mid, high in row["timings"].values())
