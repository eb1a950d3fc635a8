"""Checkpoints that a killed process or a full disk cannot spoil.

A checkpoint is a folder, which is renamed to epoch-N only once all its files are complete. So its
files always come from the same epoch. The previous checkpoint is deleted only after that rename.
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
    """Return the checkpoints in `folder`, oldest first.

    A checkpoint that the user has renamed, such as epoch-8-best, is left out. So it is neither
    loaded nor deleted.
    """
    ours = (path for path in folder.glob("epoch-*") if re.fullmatch("epoch-[0-9]+", path.name))
    return sorted(ours, key=lambda path: int(path.name.partition("-")[2]))


def save(folder: Path, net: gluon.Block, trainer: gluon.Trainer, history: list[Any]) -> None:
    """Save a checkpoint and delete the earlier ones. `history` has an item for each epoch run."""
    partial, earlier = folder / "partial", oldest_first(folder)
    partial.mkdir(parents=True, exist_ok=True)
    net.save_parameters(str(partial / "net.params"))
    trainer.save_states(str(partial / "trainer.states"))
    save_state(net, partial / "dropblock.json")
    (partial / "history.json").write_text(json.dumps(history))
    # Flush the files before the rename, or a power cut could leave a checkpoint without its data.
    for path in partial.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    partial.rename(folder / f"epoch-{len(history)}")
    for path in earlier:
        shutil.rmtree(path)


def load(folder: Path, net: gluon.Block, trainer: gluon.Trainer) -> list[Any]:
    """Restore the newest checkpoint and return its history, or [] if there is no checkpoint."""
    for path in oldest_first(folder)[-1:]:
        learning_rates = trainer.optimizer.lr_scheduler
        net.load_parameters(str(path / "net.params"), net.collect_params().list_ctx())
        trainer.load_states(str(path / "trainer.states"))
        # Keep this run's learning rates. The saved scheduler ends at the earlier run's --epochs.
        trainer.optimizer.lr_scheduler = learning_rates
        load_state(net, path / "dropblock.json")
        return json.loads((path / "history.json").read_text())
    return []
