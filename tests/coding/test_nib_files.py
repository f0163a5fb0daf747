"""The .nib file: stored ones, the decoder in the docs, and files that are damaged or hostile."""

import re
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from support import ROOT, chain, dense_net

import nib_tfp
from nib_tfp.coding import container, stream

STORED = Path(__file__).with_name("version_1")
NAMES = ["dense", "statistics", "patch"]


def expected(name):
    with np.load(STORED / "weights.npz") as file:
        return [file[key] for key in file if key.startswith(f"{name}_")]


def base():
    model = dense_net(width=64)
    model.set_weights(expected("base"))
    return model


@pytest.mark.parametrize("name", NAMES)
def test_stored_files_decode_to_the_stored_values_here_and_by_the_docs(name):
    page = (ROOT / "docs/nib-format.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*)^with open", page, re.S | re.M)[0], namespace := {})
    by_the_docs = namespace["read_nib"]((STORED / f"{name}.nib").read_bytes(), expected("base"))
    model = nib_tfp.decompress(STORED / f"{name}.nib", like=base() if name == "patch" else None)
    for stored, ours, theirs in zip(expected(name), model.get_weights(), by_the_docs, strict=True):
        np.testing.assert_array_equal(ours, stored)
        np.testing.assert_array_equal(theirs, stored)


def test_every_cut_and_every_changed_byte_is_refused():
    content = (STORED / "statistics.nib").read_bytes()
    for i in range(len(content)):
        for damaged in (content[:i], content[:i] + bytes([content[i] ^ 1 << i % 8]) + content[i + 1 :]):
            with pytest.raises(ValueError, match=r"checksum|no \.nib file|Upgrade"):
                nib_tfp.decompress(damaged)


@pytest.mark.parametrize("name", NAMES)
def test_fuzzed_codes_with_a_valid_checksum_decode_or_are_refused(name):
    description, data = container.unpack((STORED / f"{name}.nib").read_bytes())
    random, shapes, decoded = np.random.default_rng(0), description["shapes"], 0
    for _ in range(300):
        fuzzed = bytearray(
            data[: random.choice([len(data), random.integers(4, len(data))])] + bytes(random.choice([0, 0, 9]))
        )
        for place in random.integers(min(len(fuzzed), 30), size=random.integers(1, 3)):
            fuzzed[place] ^= 1 << random.integers(8)
        fuzzed[1:3] = stream._check(shapes, bytes(fuzzed[:1] + fuzzed[3:]))
        try:
            tensors = stream.Stream.unpack(bytes(fuzzed), shapes).decode(expected("base") if name == "patch" else None)
        except ValueError as error:
            assert re.search("damaged|Upgrade|base", str(error))
        else:
            decoded += 1
            assert [tensor.shape for tensor in tensors] == shapes
    assert 10 < decoded < 290


def edited(change):
    description, data = container.unpack((STORED / "dense.nib").read_bytes())
    change(description, description["model"]["config"]["layers"][1])
    return container.pack(description, data)


def function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


HOSTILE = {
    "weights, and this one has": lambda file, _: file.update(shapes=[[10**6, 10**6]]),
    "list of shapes": lambda file, _: file.update(shapes=[[-1, 2.5]]),
    "more weights than the code": lambda _, layer: layer["config"].update(units=10**9),
    "os.function": lambda _, layer: layer["config"].update(activation=function("os", "system")),
    "keras.utils.function": lambda _, layer: layer["config"].update(activation=function("keras.utils", "get_file")),
    "Lambda is not": lambda _, layer: layer.update(class_name="Lambda"),
    "TFSMLayer is not": lambda _, layer: layer.update(class_name="TFSMLayer"),
    "Other is not": lambda _, layer: layer.update(class_name="Other", registered_name="TFSMLayer"),
    "must be in the file": lambda _, layer: layer.update(class_name="StringLookup", config={"vocabulary": "words.txt"}),
    "cannot be built": lambda file, _: file.update(model=[1]),
}


@pytest.mark.parametrize("message", HOSTILE)
def test_a_file_cannot_run_code_read_files_or_fill_the_memory(message):
    with pytest.raises(ValueError, match=message):
        nib_tfp.decompress(edited(HOSTILE[message]))


def test_text_that_unpacks_without_end_is_refused():
    with pytest.raises(ValueError, match="not JSON"):
        container.inflated(zlib.compress(b"[" + b" " * container.MOST_TEXT + b"]", 1))


def test_a_layer_of_your_own_needs_like(tmp_path):
    def network():
        return chain(keras.layers.Dense(40), keras.layers.Lambda(lambda x: 2 * x))

    code = nib_tfp.compress(nib_tfp.bottleneck(network(), bits=2))
    code.save(path := tmp_path / "own.nib")
    with pytest.raises(ValueError, match="pass it as `like`"):
        nib_tfp.decompress(path)
    np.testing.assert_array_equal(nib_tfp.decompress(path, like=network())(np.eye(4)), code.model(np.eye(4)))
    with pytest.raises(ValueError, match="other shapes"):
        nib_tfp.decompress(code.data, like=dense_net())
