"""Each form of an .npz file or a folder gives what the clean one gives, and each fault gives one line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from train.data import limits
from train.data.images import load_images, read_images

X = np.random.default_rng(0).integers(0, 256, (30, 6, 8), dtype=np.uint8)
COLOUR = np.stack([X, X[::-1], 255 - X], axis=-1)
Y = np.arange(30) % 3


def load(source, labelled=True, train_size=None, image_size=None):
    source = None if source is None else str(source)
    return load_images(source, labelled=labelled, train_size=train_size, image_size=image_size, seed=0)


def npz(folder, **arrays):
    np.savez(folder / "set.npz", **arrays)
    return folder / "set.npz"


def tree(root, images=X, labels=Y, suffix=".png", convert=Image.fromarray):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        convert(image).save(root / str(label) / f"{index}{suffix}")
    return root


def refused(message, *args, **kwargs):
    with pytest.raises(ValueError, match=message) as caught:
        load(*args, **kwargs)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_embedded_mnist():
    data = load(None, train_size=200)
    assert [len(data.train), len(data.validation), len(data.test)] == [200, 1800, 10000]
    assert data.train.x.shape[1:] == (28, 28, 1) and data.train.y[:5].tolist() == [5, 0, 4, 1, 9]
    refused("2000 images.*--data mnist", None, train_size=1901)


def test_clean_npz(tmp_path):
    data = load(npz(tmp_path, x=X, y=np.array(["n10", "n2", "N1"])[Y]))
    assert (data.name, data.classes) == ("set.npz", ["N1", "n2", "n10"])
    assert (data.train.x.dtype, data.train.y.dtype) == (np.float32, np.int32)
    for image, label in zip(data.test.x, data.test.y, strict=True):
        assert label == 2 - Y[np.abs(X / 255 - image[..., 0]).sum(axis=(1, 2)).argmin()]


FORMS = {
    "channel axis": {"x": X[..., None], "y": Y},
    "channels first": {"x": X[:, None], "y": Y},
    "float64": {"images": X / 255, "labels": Y},
    "float32": {"x_train": X.astype("f4") / 255, "y_train": Y},
    "16 bits": {"x": X.astype("u2") * 257, "y": Y},
    "int64": {"X": X.astype("i8"), "Y": Y},
    "fortran": {"x": np.asfortranarray(X), "y": Y},
    "column labels": {"x": X, "y": Y[:, None]},
    "one-hot": {"x": X, "y": np.eye(3)[Y]},
    "float labels": {"x": X, "y": Y.astype(float)},
    "strings": {"x": X, "y": Y.astype(str)},
    "byte strings": {"x": X, "y": Y.astype("S")},
    "sorted": {"x": X[Y.argsort(kind="stable")], "y": np.sort(Y)},
}


@pytest.mark.parametrize("form", FORMS)
def test_npz_forms(tmp_path, form):
    clean, other = load(npz(tmp_path, x=X, y=Y)), load(npz(tmp_path, **FORMS[form]))
    assert (other.fingerprint, other.classes) == (clean.fingerprint, clean.classes)
    np.testing.assert_array_equal(other.train.x, clean.train.x)


def test_fingerprint_follows_pixels_and_labels(tmp_path):
    changed = X.copy()
    changed[3, 0, 0] ^= 1
    sets = [(X, Y), (changed, Y), (X, (Y + 1) % 3)]
    assert len({load(npz(tmp_path, x=x, y=y)).fingerprint for x, y in sets}) == 3


@pytest.mark.parametrize(
    ("pixels", "suffix", "convert"),
    [
        (X, ".png", Image.fromarray),
        (COLOUR, ".TIF", Image.fromarray),
        (X, ".png", lambda image: Image.fromarray(image.astype("u2") * 257)),
        (X, ".tiff", lambda image: Image.fromarray((image.astype("u2") * 257).astype(">u2"))),
        (X, ".tiff", lambda image: Image.fromarray(image.astype("f4") / 255)),
        (X, ".png", lambda image: Image.fromarray(image).convert("P")),
        (X, ".png", lambda image: Image.fromarray(image).convert("LA")),
        (COLOUR, ".png", lambda image: Image.fromarray(image).quantize()),
        (COLOUR, ".png", lambda image: Image.fromarray(image).convert("RGBA")),
    ],
)
def test_folder_forms(tmp_path, pixels, suffix, convert):
    root = tree(tmp_path / "pets", pixels, Y, suffix, convert)
    for stray in (".DS_Store", "0/._1.png", "1/Thumbs.db", "notes.txt"):
        (root / stray).write_text("stray")
    tree(root / "__MACOSX", X[:1], Y[:1])
    (root / "0" / "loop").symlink_to(root)
    assert load(root).fingerprint == load(npz(tmp_path, x=pixels, y=Y)).fingerprint


def test_own_splits_are_kept(tmp_path):
    tree(tmp_path / "a/train", X[:24], Y[:24])
    tree(tmp_path / "a/Test", X[24:], Y[24:])
    file = npz(tmp_path, x_train=X[:24], y_train=Y[:24], x_test=X[24:], y_test=Y[24:])
    for data in load(tmp_path / "a"), load(file):
        assert [len(data.train), len(data.validation), len(data.test)] == [22, 2, 6]
    np.testing.assert_allclose(load(file, train_size=9).train.x[..., 0], X[:9] / 255)
    refused("there are 24", file, train_size=25)
    tree(tmp_path / "a/val", 255 - X[:3], Y[:3])
    assert len(load(tmp_path / "a").validation) == 3


def test_a_class_may_be_called_train(tmp_path):
    assert load(tree(tmp_path, X, np.array(["bus", "car", "train"])[Y])).classes == ["bus", "car", "train"]


def test_an_unknown_part_is_not_taken_for_a_class(tmp_path):
    tree(tmp_path / "train")
    tree(tmp_path / "holdout")
    refused("beside the training.*'holdout'", tmp_path)


def test_unlabelled(tmp_path):
    flat, nested = tree(tmp_path / "flat", X, [""] * 30), tree(tmp_path / "nested", X, [f"a/{y}" for y in Y])
    for source in flat, nested, npz(tmp_path, x=X, y=Y / 7):
        data = load(source, labelled=False)
        assert data.classes is None and data.train.y is None and len(data.train) == 22
    refused("has no class", flat)


def test_mixed_sizes_and_colours(tmp_path):
    Image.new("RGB", (90, 70), "red").save(tree(tmp_path) / "1/photo.jpg")
    refused("photo.jpg is 70 high.*--image-size", tmp_path)
    assert load(tmp_path, image_size=5).train.x.shape[1:] == (5, 5, 3)


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".jpg"])
def test_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(X[0]).save(tmp_path / f"a{suffix}", exif=exif, **({"quality": 100} if suffix == ".jpg" else {}))
    pixels = read_images(str(tmp_path), (8, 6, 1), resize=False)[1]
    np.testing.assert_allclose(pixels[0, ..., 0], np.rot90(X[0], -1) / 255, atol=0.02)


def test_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert read_images(str(tmp_path / "a.png"), (2, 2, 3), resize=False)[1].min() == 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "the file has 'a', 'b'"),
        ({"x": X}, "no labels"),
        ({"x": X, "y": Y[1:]}, "30 images.*29"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X * 1.0, "y": Y}, r"outside \[0, 1\]"),
        ({"x": X % 2, "y": Y}, "all but black"),
        ({"x": X.reshape(30, -1), "y": Y}, r"shape \(30, 48\)"),
        ({"x": X[:0], "y": Y[:0]}, "one or more"),
        ({"x": X, "y": Y * 0}, "single class"),
        ({"x": X, "y": Y / 2}, "label 1 is 0.5"),
        ({"x": X, "y": np.ones((30, 3))}, "not one-hot"),
        ({"x": X, "y": Y.astype(object)}, "pickled"),
        ({"x": X[:3], "y": Y[:3]}, "too few"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y + 1}, "lack: '3'"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    assert "set.npz" in refused(message, npz(tmp_path, **arrays))


def test_bad_files(tmp_path):
    refused("no images", tmp_path)
    refused("no such file", tmp_path / "typo")
    refused("no such file", "photos.npz")
    file = npz(tmp_path, x=X, y=Y)
    file.write_bytes(file.read_bytes()[:500])
    refused("set.npz: cannot be read", file)
    image = tree(tmp_path / "a") / "1/4.png"
    refused("not a set of images", image)
    for content in image.read_bytes()[:60], b"text":
        image.write_bytes(content)
        refused("4.png: the image cannot be read", tmp_path / "a")


def test_limit_names_ways_out_that_work(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXEL_BYTES", 4 * X[:20].size)
    for source in npz(tmp_path, x=X, y=Y), tree(tmp_path / "a"):
        refused("--image-size or --train-size", source)
        assert len(load(source, train_size=6).train) == 6 and len(load(source, image_size=4).train) == 22


def test_scoring_decodes_as_training_does(tmp_path):
    root = tree(tmp_path / "a", COLOUR)
    names, pixels = read_images(str(root), (4, 4, 3), resize=True)
    assert names[:3] == ["0/0.png", "0/3.png", "0/6.png"]
    assert (pixels == load(root, image_size=4).train.x[0]).all(axis=(1, 2, 3)).any()
    names, grey = read_images(str(root / "0/0.png"), (6, 8, 1), resize=False)
    np.testing.assert_allclose(grey[0, ..., 0], COLOUR[0] @ [0.299, 0.587, 0.114] / 255, atol=1e-6)
    names, pixels = read_images(str(npz(tmp_path, x_test=X)), (6, 8, 3), resize=False)
    assert names[1] == "x_test[1]" and pixels.shape == (30, 6, 8, 3)
    with pytest.raises(ValueError, match=r"0/0.png is 6 high"):
        read_images(str(root), (4, 4, 3), resize=False)


def test_image_readers_import_nothing_slow():
    code = "import sys, train.data.images; assert not {'keras', 'tensorflow', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("TrainImages", "val")],
)
def test_folders_named_for_their_part_are_splits_and_unlabelled_ones_are_left_out(train, test, tmp_path, capsys):
    folders = [f"{train}/{i % 2}" for i in range(20)] + [f"{test}/{i % 2}" for i in range(6)] + ["test_unlabelled"]
    for i, folder in enumerate(folders):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(i).integers(256, size=(8, 8), dtype="uint8")
        kind = ["jp2", "jpe", "pbm", "png"][i % 4]
        Image.fromarray(pixels > 99 if kind == "pbm" else pixels).save(tmp_path / folder / f"{i}.{kind}")
    data = load_images(str(tmp_path), labelled=True, train_size=None, image_size=None, seed=0)
    assert (data.classes, len(data.train) + len(data.validation), len(data.test)) == (["0", "1"], 20, 6)
    assert "'test_unlabelled', which have no classes" in capsys.readouterr().err


def test_pixels_in_a_wider_type_are_scored_right_or_refused(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(5, 4, 4, 1))
    np.savez(file := str(tmp_path / "new.npz"), x=pixels.astype("int32"))
    np.testing.assert_allclose(read_images(file, (4, 4, 1), False)[1], pixels / 255, atol=1e-6)
    for dark in (pixels.astype("uint16"), (pixels > 99).astype("uint8")):
        np.savez(file, x=dark)
        with pytest.raises(ValueError, match="all but black"):
            read_images(file, (4, 4, 1), False)
