"""The examples' readers of data sets."""

import functools
import http.server
import importlib
import pickle
import re
import shutil
import tarfile
import threading
from pathlib import Path

import pytest

from support.datasets import write_cifar, write_mnist
from support.helpers import ROOT, run_main

pytestmark = pytest.mark.one_path
CIFARS = {
    f"cifar{classes}-{version}": functools.partial(write_cifar, classes=classes, version=version)
    for classes in (10, 100)
    for version in ("binary", "python")
}
WRITERS = {"fashion-mnist": write_mnist, **CIFARS}


@pytest.fixture
def images(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("images")


def assert_reads(images, source):
    training, test = images.load(str(source))
    assert len(training.labels) == 640
    for pixels, labels in (training, test):
        assert pixels.shape[1:] in ((3, 32, 32), (1, 28, 28)) and list(labels[:3]) == [0, 1, 0]
        assert (255 * labels == pixels.T).all()


def assert_refused(source, message):
    with pytest.raises(AssertionError, match=f"(?s)error: .*{message}"):
        run_main(ROOT / "examples/train.py", "--data", source)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_folder_is_read_and_a_damaged_file_named(images, tmp_path, kind):
    path = WRITERS[kind](tmp_path)
    assert_reads(images, tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    assert_refused(tmp_path, re.escape(str(path)))


@pytest.mark.parametrize("kind", CIFARS)
def test_an_archive_is_read_and_a_damaged_one_named(images, tmp_path, kind):
    folder, archive = tmp_path / kind, tmp_path / f"{kind}.tar.gz"
    folder.mkdir()
    CIFARS[kind](folder)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, kind)
    shutil.rmtree(folder)
    assert_reads(images, archive)
    assert_reads(images, tmp_path)
    archive.write_bytes(archive.read_bytes()[:-999])
    assert_refused(archive, f"{kind}.tar.gz is cut short")


def test_a_pickle_of_anything_but_arrays_is_refused(tmp_path):
    (tmp_path / "train").write_bytes(pickle.dumps(Path("a")))
    assert_refused(tmp_path, "train is cut short, or is not CIFAR-100: it asks for pathlib")


def test_an_unknown_data_set_is_refused():
    assert_refused("imagenet", "imagenet is neither a folder, a file, nor one of")


@pytest.mark.parametrize("has_file", [False, True])
def test_a_failed_download_gives_advice_and_leaves_nothing(tmp_path, monkeypatch, has_file):
    served, home = tmp_path / "served/gluon/dataset/cifar100", tmp_path / "home"
    served.mkdir(parents=True)
    if has_file:
        (served / "cifar-100-binary.tar.gz").write_text("a login page")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MXNET_GLUON_REPO", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HOME", str(home))
        assert_refused("cifar100", "cannot download cifar100.*Download it from https:")
        server.shutdown()
    assert list((home / ".mxnet/datasets").iterdir()) == []
