"""The patches to MXNet, and the order of the package's folders."""

import re
import tempfile

from mxnet_dropblock._patches import OTHER_PATCHES, PATCHES
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import pytest

from support.helpers import GOLDEN, ROOT, run_python

PRELUDE = """
import pickle, sys, numpy
vars(numpy).setdefault("bool", bool)
import mxnet as mx, mxnet.contrib.quantization, mxnet.onnx

modules = {name: module for name, module in sys.modules.items() if name.startswith("mxnet")}
classes = {each for module in modules.values() for each in vars(module).values()
           if isinstance(each, type) and each.__module__.startswith("mxnet")}
owners = [(each.__name__.rpartition(".")[2], each) for each in (*modules.values(), *classes)]
for name in ("MXSymbolSaveToJSON", "MXSymbolSaveToFile", "MXSymbolCreateFromJSON",
             "MXSymbolCreateFromFile"):
    getattr(mx.base._LIB, name)
owners.append(("_LIB", mx.base._LIB))
known = [dict(vars(owner)) for _, owner in owners]

def patched():
    '''Since the last call.'''
    found = set()
    for (label, owner), before in zip(owners, known):
        for name, value in list(vars(owner).items()):
            origin = str(getattr(value, "__module__", ""))
            is_ours = hasattr(value, "__wrapped__") or "mxnet_dropblock" in origin
            if is_ours and before.get(name) is not value and "Dropblock" not in name:
                found.add(f"{label}.{name}")
                before[name] = value
    return sorted(found)

import mxnet_dropblock as db
at_import = patched()
"""
LAYERS = [
    "_runtime",
    "_graph",
    "_portable",
    "_ops",
    "_rates",
    "_analysis",
    "_passes",
    "_gluon",
    "_networks",
    "_migration",
    "_checkpoints",
    "_patches",
    "_cli",
]


def run(program):
    return run_python("-c", PRELUDE + program).stdout.split()


def test_all_patches_are_made_at_import_and_the_manual_lists_them():
    program = """
db.add_dropblock(net := mx.gluon.model_zoo.vision.resnet18_v1(), ramp=5, seed=1)
db.save_state(pickle.loads(pickle.dumps(net)), sys.argv[1])
db.load_state(net, sys.argv[1])
symbol = mx.sym.load_json(db.DropBlock()(mx.sym.var("data")).tojson())
symbol.simple_bind(mx.cpu(), data=(1, 1, 8, 8))
assert not [name for name in sys.modules if "mxnet_dropblock._migration" in name]
assert not patched()
print(*at_import)
"""
    with tempfile.NamedTemporaryFile() as file:
        made = {*run_python("-c", PRELUDE + program, file.name).stdout.split(), "library.load"}
    listed = [name for _, names, *_ in PATCHES for name in names.split()]
    listed += ["load"] * (not WHY_PORTABLE)
    assert sorted(each.partition(".")[2] for each in made) == sorted(listed)


@pytest.mark.one_path
def test_the_patches_that_an_old_pickle_adds_are_listed():
    made = run(f"pickle.load(open('{GOLDEN}/objects-v1.pickle', 'rb')); print(*patched())")
    (listed,) = (names for names, when, *_ in OTHER_PATCHES if "pickle" in when)
    assert made == listed.split()


@pytest.mark.one_path
@pytest.mark.parametrize("folder", LAYERS)
def test_no_folder_imports_one_above_it(folder):
    for path in (ROOT / "mxnet_dropblock" / folder).glob("*.py"):
        used = set(re.findall(r"from \.\.(_[a-z]+)", path.read_text("utf-8")))
        assert used <= set(LAYERS[: LAYERS.index(folder)]), path


@pytest.mark.one_path
def test_a_mixins_setstate_is_never_hidden():
    program = f"""
import copy
class Mixin:
    def __setstate__(self, state): vars(self).update(state, restored=True)
class Net(mx.gluon.HybridBlock, Mixin): pass
for step in (list, db.DropBlock, lambda: pickle.load(open('{GOLDEN}/objects-v1.pickle', 'rb'))):
    step()
    print(copy.deepcopy(Net()).restored)
"""
    assert run(program) == ["True"] * 3
