"""No run is lost at its end, and what is shipped is what is said of it."""

import errno
import json
import keyword
import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import stored
import tensorflow as tf
from support import ROOT, chain, dense_net, normal, python, refusal

import nib_tfp
from models.convnet import build_convnet
from nib_tfp import loop
from nib_tfp.layers import ActivationBottleneck, NoisyDense
from nib_tfp.storage import atomic, cards, exports
from train import certify, mnist_vae, predict, table, tune
from train.jobs.settings import TableSettings
from train.jobs.table import TableJob
from train.run import flags

VAE = ["--steps", "50", "--width", "8", "--depth", "1", "--importance-samples", "1", "--output", "out"]
TABLE = ROOT / "tests/format_1/kinds/table_dear"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_whole(folder):
    card = cards.read_card(folder)
    assert [cards.verify(Path(folder), card, name) for name in card["files"]]


def test_a_shipped_draw_follows_no_seed_and_has_the_stated_noise():
    model, kernels = chain(NoisyDense(100, noise_scale=0.3), shape=(200,)), []
    for name in ("first", "second"):
        keras.utils.set_random_seed(0)
        nib_tfp.export(model, name, draws=1)
        kernels.append(keras.models.load_model(name).get_weights()[0])
    keras.utils.set_random_seed(0)
    others = [nib_tfp.strip(model, *arguments).get_weights()[0] for arguments in ([1], [1, 0], [1, 0], [0])]
    np.testing.assert_array_equal(others[1], others[2])
    noises = np.reshape([kernel - others[3] for kernel in (*kernels, *others[:2])], (4, -1)) / 0.3
    np.testing.assert_allclose(np.cov(noises), np.eye(4), atol=0.06)
    assert nib_tfp.read_card("first")["capacity"]["covers_stock_model"]


@pytest.mark.parametrize(
    ("parts", "draws", "reason"),
    [
        ([], 0, "mean weights"),
        ([], 2, "average"),
        ([ActivationBottleneck], 1, "tanh"),
        ([keras.layers.Dense], 1, "no noise"),
    ],
)
def test_nothing_else_is_called_covered(parts, draws, reason):
    nib_tfp.export(chain(NoisyDense(2), *[part(2) for part in parts]), "out", draws)
    capacity = nib_tfp.read_card("out")["capacity"]
    assert not capacity["covers_stock_model"] and reason in capacity["covers"].partition("not the stock model")[2]


@pytest.mark.slow
def test_awkward_column_names_export_and_the_card_scores_the_shipped_draws(monkeypatch):
    keras.backend.clear_session()  # Keras' next operations get the plain names.
    names = ["Class", "Yield", "From", "self", "Cast", "Concatenate", "Where", "Stack", "Mean", "Draw 0", "Table"]
    rows = pd.DataFrame(normal(200, len(names)), columns=names).assign(Lambda=np.resize(["a", "b"], 200))
    rows.assign(y=np.where(rows["Class"] > 0, "up", "down")).to_csv("rows.csv", index=False)
    scores = iter([1.0, 0.1])  # The draws beat the mean weights.
    monkeypatch.setattr("train.jobs.folded.first_score", lambda *_: next(scores))
    table.main(arguments := ["--data", "rows.csv", "--target", "y", "--steps", "50", "--width", "4", "--draws", "2"])
    card, test = (
        nib_tfp.read_card("saved_models/rows"),
        TableJob(flags.settings(TableSettings, table.parser().parse_args(arguments))).data.test,
    )
    inputs = nib_tfp.table_inputs("saved_models/rows", test.x)
    served = tf.saved_model.load("saved_models/rows")
    for outputs in (
        keras.models.load_model("saved_models/rows")(inputs),
        *served.signatures["serving_default"](**inputs).values(),
    ):
        assert nib_tfp.metrics.negative_log_likelihood(test.y, outputs) == pytest.approx(card["test_nll"], rel=1e-5)
    assert card["draws"] == 2


def test_inputs_of_any_name_export():
    inputs = [keras.Input((1,), name=name) for name in (*keyword.kwlist, "self", "1st", "a-b", "a_b", "größe")]
    nib_tfp.export(keras.Model(inputs, NoisyDense(1)(keras.layers.Concatenate()(inputs))), "out")
    assert len(tf.saved_model.load("out").signatures["serving_default"].structured_input_signature[1]) == len(inputs)


def test_a_table_export_takes_rows_as_users_hold_them():
    expected = json.loads((TABLE.parent / "expected.json").read_text())["table_dear"]
    frame = pd.DataFrame({"note": 1, "Town": [" a", "b", "c"], "size": [3, None, 12]})
    noisy, stock = nib_tfp.load(TABLE), keras.models.load_model(TABLE)
    for rows in (frame, {"size": np.array([3, np.nan, 12]), "town": np.array(["a", "b", "c"])}):
        np.testing.assert_allclose(nib_tfp.predict(noisy, rows, 2, seed=0).mean, expected["draws"], atol=1e-5)
        for outputs in (noisy.predict(rows, verbose=0), stock(nib_tfp.table_inputs(TABLE, rows))):
            np.testing.assert_allclose(outputs, expected["mean_weights"], atol=1e-5)
    for rows, message in ((frame[["size"]], "'town'"), (frame.assign(size="big"), "row 0 has 'big'")):
        with pytest.raises(ValueError, match=message):
            nib_tfp.predict(noisy, rows)


def immovable(monkeypatch, path, code):
    """Makes `path` and the folders in it refuse to be renamed, as in a Docker image or at a mount point."""
    fixed, rename = {path.resolve(), *filter(Path.is_dir, path.resolve().rglob("*"))}, os.rename

    def guarded(source, target=None):
        if {Path(source).resolve(), Path(target).resolve()} & fixed:
            raise OSError(code, os.strerror(code))
        return rename(source, target)

    monkeypatch.setattr(os, "rename", guarded)
    monkeypatch.setattr(atomic, "_exchange", guarded)
    monkeypatch.setattr(os.path, "ismount", lambda other: code == errno.EBUSY and other == path.resolve())


@pytest.mark.parametrize("code", [errno.EXDEV, errno.EBUSY])
def test_an_export_that_cannot_be_moved_is_replaced_in_place_also_after_a_kill(code, monkeypatch, tmp_path):
    shutil.copytree(TABLE, out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    immovable(monkeypatch, out, code)
    nib_tfp.export(nib_tfp.bottleneck(dense_net()), out, overwrite=True, files={"old.txt": b""})
    assert_whole(out)
    moves, replace = [0, 0, 0, 1], os.replace
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "replace", lambda *paths: sys.exit() if moves.pop(0) else replace(*paths))
        nib_tfp.export(nib_tfp.bottleneck(dense_net(outputs=7)), out, overwrite=True)
    exports.check_place(out, overwrite=True)
    assert_whole(out)
    assert nib_tfp.load(out).output_shape == (None, 7) and (out / "notes.txt").read_text() == "mine"
    assert not [*out.glob(".*"), *out.glob("old.txt")] and [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.slow
def test_a_command_on_windows_with_a_narrow_console(tmp_path):
    code = """
import fcntl, os
from train import free_energy
from train import tune
sync = os.fsync
def fsync(handle):
    if fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(9, "Bad file descriptor")
    sync(handle)
os.fsync = fsync
free_energy.main(["--widths", "3", "6", "1", "--true-widths", "3", "2", "1"])
tune.main()
"""
    output = python("-c", code, "vae", *VAE, "--trials", "1", cwd=tmp_path, PYTHONIOENCODING="cp1252")
    assert "Saved to out" in output
    assert_whole("out")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "x"), RuntimeError("errno = 28, 'No space left on device'")])
def test_a_full_disk_is_named(error, monkeypatch):
    def save(*arguments, **settings):
        raise error

    model = nib_tfp.bottleneck(dense_net())
    monkeypatch.setattr(keras.Model, "save", save)
    with pytest.raises(OSError, match="disk is full"):
        nib_tfp.export(model, "out")


@pytest.mark.slow
def test_a_failed_export_keeps_the_run_and_one_that_would_fail_stops_it_at_once(monkeypatch, capsys, tmp_path):
    def broken(*arguments):
        raise RuntimeError("the true cause")

    with monkeypatch.context() as patch:
        patch.setattr(cards, "write_card", broken)
        message = refusal(mnist_vae.main, VAE, capsys)
    assert "the true cause" in message and "same command" in message and list(tmp_path.glob(".out.checkpoints*/*"))
    monkeypatch.setattr(nib_tfp.VAE, "fit", None)
    mnist_vae.main(VAE)
    assert_whole("out")
    monkeypatch.setattr(exports.saved_model, "write", broken)
    monkeypatch.delattr(loop, "fit")
    Path("rows.csv").write_text(stored.ROWS)
    rows = ["--data", "rows.csv", "--target", "dear"]
    for main, arguments in ((table.main, rows), (certify.main, rows), (tune.main, ["table", *rows])):
        assert "not trained. RuntimeError: the true cause" in refusal(main, arguments, capsys)


@pytest.mark.slow
def test_an_error_in_a_trial_is_shown_and_the_trial_is_tried_again(monkeypatch, capsys):
    arguments, fit, calls = ["vae", *VAE, "--trials", "2"], loop.fit, []

    def short_of_memory(*arguments, **options):
        calls.append(1)
        if len(calls) == 2:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating")
        fit(*arguments, **options)

    monkeypatch.setattr(loop, "fit", short_of_memory)
    assert "OOM when allocating" in refusal(tune.main, arguments, capsys)
    tune.main(arguments)
    search = nib_tfp.read_card("out")["search"]
    assert (len(search["trials"]), search["failed"]) == (2, 0)


def lite(folder, x):
    content = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    return tf.lite.Interpreter(model_content=content).get_signature_runner("serving_default")(images=x)["outputs"]


@pytest.mark.parametrize("draws", [None, 0, 2])
def test_exports_compute_in_float32_and_convert_to_tensorflow_lite(draws):
    folder, x = ROOT / "saved_models/convnet_cifar10", np.abs(normal(3, 32, 32, 3)) % 1
    if draws is not None:
        keras.config.set_dtype_policy("mixed_bfloat16")
        model, folder = nib_tfp.bottleneck(build_convnet(width=4, output_activation="softmax")), Path("out")
        nib_tfp.export(model, folder, draws)
        assert model.layers[0].layer.compute_dtype == "bfloat16"
        keras.config.set_dtype_policy("float32")
    assert "float16" not in (folder / "config.json").read_text()
    np.testing.assert_allclose(lite(folder, x), keras.models.load_model(folder)(x), atol=1e-4)


@pytest.mark.parametrize(
    ("key", "value"), [("classes", ...), ("classes", None), ("classes", ["a"]), ("capacity", 3), ("columns", [{}])]
)
def test_a_card_that_lacks_an_entry_gets_one_line(key, value, capsys):
    shutil.copytree(TABLE, "out")
    card = nib_tfp.read_card("out") | {key: value}
    Path("out/card.json").write_text(json.dumps({name: entry for name, entry in card.items() if entry is not ...}))
    Path("rows.csv").write_text(stored.ROWS)
    assert key in refusal(predict.main, ["out", "rows.csv"], capsys)


@pytest.mark.slow
def test_the_loading_line_for_legacy_keras(tmp_path):
    line = 'keras.models.load_model("saved_models/vae_2bit")'
    assert line in (ROOT / "docs/exports.md").read_text().partition("TF_USE_LEGACY_KERAS")[2]
    python("-c", f"import keras; {line}.get_layer('encoder')", cwd=ROOT, TF_USE_LEGACY_KERAS="1")


@pytest.mark.slow
def test_the_command_does_not_certify_copies():
    rows = pd.DataFrame(normal(200, 20)).assign(y=np.random.default_rng(1).choice(["heads", "tails"], 200))
    pd.concat([rows] * 10).to_csv("rows.csv", index=False)
    certify.main(["--data", "rows.csv", "--target", "y", "--prior", "learned", "--steps", "200"])
    assert nib_tfp.read_card("saved_models/rows_certified")["certificate"]["error_bound"] > 0.5


@pytest.mark.slow
def test_categories_that_pandas_reads_as_other_things_give_the_files_own_predictions():
    cells = {
        "flag": ["true", "false"],
        "zone": ["NA", "EU", "AS"],
        "code": ["01", "02", "x", "x", "x"],
        "Size": ["1.5", "2.5"],
    }
    rows = pd.DataFrame({name: np.resize(values, 120) for name, values in cells.items()})
    rows.assign(size=normal(120), y=normal(120, seed=1)).to_csv("rows.csv", index=False)
    table.main(["--data", "rows.csv", "--target", "y", "--steps", "25", "--width", "4", "--draws", "0"])
    exact = pd.read_csv("rows.csv", dtype=str, keep_default_na=False).query("code != 'x'")
    exact.to_csv("new.csv", index=False)
    parsed = pd.read_csv("new.csv")
    assert parsed["flag"].dtype == bool and parsed["zone"].isna().any() and parsed["code"].dtype == int
    keras.tree.map_structure(
        np.testing.assert_array_equal, *(nib_tfp.table_inputs("saved_models/rows", each) for each in (exact, parsed))
    )
    with pytest.raises(ValueError, match="named 'size'"):
        nib_tfp.table_inputs("saved_models/rows", parsed.drop(columns="size"))


def test_a_model_that_took_its_input_type_from_a_mixed_policy_exports_float32():
    keras.config.set_dtype_policy("mixed_float16")
    (model := keras.Sequential([keras.layers.Dense(2)]))(normal(2, 4))
    nib_tfp.export(nib_tfp.bottleneck(model), "out")
    assert tf.saved_model.load("out").serve(normal(2, 4)).dtype == "float32"
