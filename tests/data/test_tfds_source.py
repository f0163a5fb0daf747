"""TFDS names, read from a real TFDS directory. The network is always a mock."""

import threading
import urllib.error
from unittest import mock

import numpy as np
import pytest

from train.data import limits, splits
from train.data import tfds as reader
from train.data.images import load_images

tfds = pytest.importorskip("tensorflow_datasets")

X = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    features = {
        "id": tfds.features.Text(),
        "image": tfds.features.Image(shape=X.shape[1:]),
        "label": tfds.features.ClassLabel(names=list("abcdefghij")),
    }
    examples = [(index, {"id": f"n_{index:05d}", "image": X[index], "label": index % 2}) for index in range(40)]
    doubled = {name: features["image"] for name in ("another", "picture")}
    doubled |= {
        "angle": tfds.features.ClassLabel(names=["x", "y"]),
        "kind": tfds.features.ClassLabel(names=["cat", "dog"]),
    }
    pairs = [(i, {"another": 0 * X[i], "picture": X[i], "angle": i // 20, "kind": i % 2}) for i in range(40)]
    for name, kinds, parts in (
        ("cifar10", features, {"train": examples[:30], "test": examples[30:]}),
        ("mine", features, {"train": examples}),
        ("two_labels", doubled, {"train": pairs}),
    ):
        with mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
            tfds.dataset_builders.store_as_tfds_dataset(
                name, "3.0.2", tfds.features.FeaturesDict(kinds), parts, data_dir=folder
            )
    return folder


@pytest.fixture(autouse=True)
def urlopen(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared))
    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", mock.Mock(side_effect=OSError("disk\nfull")))
    with mock.patch("urllib.request.urlopen", side_effect=urllib.error.URLError("offline")) as urlopen:
        yield urlopen


def load(name, train_size=None):
    return load_images(name, labelled=True, train_size=train_size, image_size=None, seed=0)


def test_cifar10_comes_in_the_publishers_order(urlopen):
    data = load("cifar10", train_size=20)
    assert (data.name, data.classes, data.train.y[:3].tolist()) == ("cifar10", ["a", "b"], [0, 1, 0])
    np.testing.assert_allclose(np.concatenate([data.train.x, data.validation.x, data.test.x]), X / 255)
    urlopen.assert_not_called()


def test_train_size_reads_only_the_start(monkeypatch):
    monkeypatch.setattr(splits, "MAX_VALIDATION", 5)
    monkeypatch.setattr(splits, "MAX_TEST", 5)
    with mock.patch.object(reader, "_values", wraps=reader._values) as values:
        data = load("mine", train_size=10)
    assert [len(data.train), len(data.validation), len(data.test)] == [10, 3, 3]
    assert {call.args[1] for call in values.call_args_list} == {"train[:20]"}


def test_sizes_are_refused_from_metadata(monkeypatch):
    monkeypatch.setattr(reader, "_values", None)
    monkeypatch.setattr(limits, "MAX_PIXEL_BYTES", 1000)
    with pytest.raises(ValueError, match="there are 40"):
        load("mine", train_size=41)
    with pytest.raises(ValueError, match=r"40 images.*--train-size"):
        load("mine")


def test_offline_names_the_alternative():
    with pytest.raises(ValueError, match=r"network cannot be reached.*\.npz file or a folder"):
        load("mnist")


def test_a_silent_network_is_not_waited_for(urlopen, monkeypatch):
    release = threading.Event()
    urlopen.side_effect = lambda *args, **kwargs: release.wait(10) and mock.Mock()
    monkeypatch.setattr(reader, "_NETWORK_SECONDS", 0.05)
    with pytest.raises(ValueError, match="network cannot be reached"):
        load("mnist")
    release.set()


def test_a_failed_download_is_one_line(urlopen):
    urlopen.side_effect = None
    with pytest.raises(ValueError, match=r"could not prepare the data set \(disk full\)"):
        load("mnist")


@pytest.mark.parametrize("name", ["photso", "my_data/photos", "./mnist", "mnist.npz", "mnist/x.npz", ""])
def test_a_mistyped_path_is_not_downloaded(name, urlopen):
    with pytest.raises(ValueError, match="no such file"):
        load(name)
    urlopen.assert_not_called()


@pytest.mark.parametrize("keys", [("picture", "kind"), None])
def test_the_target_is_the_one_that_the_data_set_names(keys, monkeypatch):
    monkeypatch.setattr(tfds.core.DatasetInfo, "supervised_keys", keys)
    if keys is None:
        with pytest.raises(ValueError, match=r"angle.*kind"):
            load("two_labels")
    else:
        data = load("two_labels")
        assert data.classes == ["cat", "dog"] and data.train.x.any()
