"""Checkpoints that a kill or a full disk cannot spoil.

Each is a folder, which gets its name only once all its files are whole. So they are all of one
epoch, and the checkpoint before it stays until then.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from mxnet_dropblock import load_state, save_state

from mxnet import gluon


def oldest_first(folder: Path) -> list[Path]:
    """A folder that the user has renamed, such as epoch-8-best, is neither loaded nor deleted."""
    ours = (path for path in folder.glob("epoch-*") if re.fullmatch("epoch-[0-9]+", path.name))
    return sorted(ours, key=lambda path: int(path.name.partition("-")[2]))


def save(folder: Path, net: gluon.Block, trainer: gluon.Trainer, history: list[Any]) -> None:
    """`history` has an item for each epoch so far."""
    partial, earlier = folder / "partial", oldest_first(folder)
    partial.mkdir(parents=True, exist_ok=True)
    net.save_parameters(str(partial / "net.params"))
    trainer.save_states(str(partial / "trainer.states"))
    save_state(net, partial / "dropblock.json")
    (partial / "history.json").write_text(json.dumps(history))
    for path in partial.iterdir():  # or a power cut could leave the name without the data
        with path.open("rb") as file:
            os.fsync(file.fileno())
    partial.rename(folder / f"epoch-{len(history)}")
    for path in earlier:
        shutil.rmtree(path)


def load(folder: Path, net: gluon.Block, trainer: gluon.Trainer) -> list[Any]:
    """Restore the newest one, if there is any, and return its history."""
    for path in oldest_first(folder)[-1:]:
        learning_rates = trainer.optimizer.lr_scheduler
        net.load_parameters(str(path / "net.params"), net.collect_params().list_ctx())
        trainer.load_states(str(path / "trainer.states"))
        trainer.optimizer.lr_scheduler = learning_rates  # the saved ones end with the old --epochs
        load_state(net, path / "dropblock.json")
        return json.loads((path / "history.json").read_text())
    return []
