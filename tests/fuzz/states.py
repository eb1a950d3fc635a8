"""For atheris: a saved state is taken whole, or refused with ValueError and without a change."""

import json
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mxnet_dropblock import DropBlockStates, load_state, save_state
from mxnet_dropblock._checkpoints import states
from mxnet_dropblock._runtime import checks, documents

from support.helpers import GOLDEN
from support.nets import with_states

FOLDER = tempfile.TemporaryDirectory()
FILE, NET, STATES = Path(FOLDER.name, "state.json"), with_states(), DropBlockStates(0)
SOUND = [(GOLDEN / name).read_text() for name in ("net-v1.json", "stream-v1.json")]
ODD = [None, True, -1, 0.5, 1e999, 2**48, 2**63, 2**64, "1", [], [[]], [-1], [0] * 70000, {}]


def spoil(value, provider):
    """Bytes alone would rarely stay JSON, so most inputs replace parts of a sound state."""
    choice = provider.ConsumeIntInRange(0, 31)
    if choice > 29:
        return provider.PickValueInList(ODD) if choice == 30 else provider.ConsumeInt(9)
    if isinstance(value, dict):
        keys = list(value)[choice == 29 :]
        return {key: spoil(value[key], provider) for key in keys}
    return [spoil(each, provider) for each in value] if isinstance(value, list) else value


def saved():
    save_state(NET, FILE)
    return json.loads(FILE.read_text())


def one_input(data):
    provider = atheris.FuzzedDataProvider(data)
    sound = provider.PickValueInList(SOUND)
    if provider.ConsumeBool():
        content = json.dumps(spoil(json.loads(sound), provider)).encode()
    else:
        at = provider.ConsumeIntInRange(0, len(sound))
        content = sound[:at].encode() + provider.ConsumeBytes(9) + sound[at + 1 :].encode()

    def restore_net():
        FILE.write_bytes(content)
        load_state(NET, FILE)

    for restore, current in (
        (restore_net, saved),
        (lambda: STATES.set_state(json.loads(content)), STATES.get_state),
    ):
        expected = current()
        try:
            restore()
            expected = json.loads(content)
            expected["version"] = current()["version"]  # an earlier one is upgraded
        except ValueError:
            pass
        assert current() == expected


if __name__ == "__main__":
    for function in (states._check, documents.read, documents.fields_of, checks.integer, spoil):
        atheris.instrument_func(function)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
