"""A model's code, and the model that it decodes to."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nib_tfp.coding import architecture, container, parts
from nib_tfp.coding.stream import Stream
from nib_tfp.convert.stripping import for_export
from nib_tfp.graph import structure, tasks
from nib_tfp.storage import atomic
from nib_tfp.storage.exports import CODE_FILE


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Code:
    """What `compress` returns. `data` is all that was learned, and `model` the stock Keras model that it decodes to.

    >>> import nib_tfp
    >>> plain = keras.Sequential([keras.Input((99,)), keras.layers.Dense(10, "softmax")])
    >>> code = nib_tfp.compress(nib_tfp.bottleneck(plain, bits=2), size=200)
    >>> len(code.data), code.model.count_params()
    (200, 1000)
    """

    data: bytes
    #: A stock model with the architecture, and for a patch with the base's weights.
    like: keras.Model
    #: What the model's loss said of its outputs, as `outputs=` takes it.
    outputs: str | None = None

    @property
    def base(self) -> dict[str, str] | None:
        """For a patch, its base's "name" and "checksum"."""
        checksum = Stream.unpack(self.data, architecture.shapes(self.like)).base
        names = [layer.name for layer in structure.leaves(self.like) if isinstance(layer, keras.Model)]
        return {"name": ", ".join(names) or self.like.name, "checksum": checksum.hex()} if checksum else None

    @functools.cached_property
    def model(self) -> keras.Model:
        return decompress(self.data, self.like)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .nib file: `data`, the architecture and a checksum. It appears whole or not at all."""
        if Path(path).expanduser().is_dir():
            raise IsADirectoryError(f"{path} is a directory. Pass the name of a file, such as model.nib.")
        content = self.file()
        with atomic.writing(Path(path).expanduser()) as file:
            file.write(content)

    def file(self, about: Mapping[str, Any] | None = None) -> bytes:
        """Returns the bytes of a .nib file. `about` is kept in it as JSON."""
        description = {"shapes": architecture.shapes(self.like), "model": architecture.describe(self.like)}
        description |= {"base": self.base} if self.base else {}
        return container.pack(description | ({"about": about} if about else {}), self.data)

    def __repr__(self) -> str:
        return f"<Code of {len(self.data):,} bytes for the {self.like.count_params():,} weights of '{self.like.name}'>"


def decompress(source: str | os.PathLike[str] | bytes, like: keras.Model | None = None) -> keras.Model:
    """Returns the stock model in a .nib file, given its path, its export or its bytes, or in a `Code`'s `data`.

    No code runs from the file. `like` is a built model, plain or noisy, which is left as it is. It gives the
    architecture for bare `data`, for layers of your own and for subclassed models; and for a patch, the base.

    >>> decompress("saved_models/vae_2bit/model.nib").name
    'vae'
    """
    if isinstance(source, bytes | bytearray | memoryview) and source[: len(container.MAGIC)] != container.MAGIC:
        description, data = None, bytes(source)
    else:
        description, data = read(source)
    if like is not None:
        if not (isinstance(like, keras.Model) and like.weights):
            raise ValueError(f"`like` must be a Keras model that has its weights. Build it first. Received: {like!r}")
        code = Stream.unpack(data, architecture.shapes(like := tasks.unfolded(like)))
        tensors = parts.read(like, pretrained=True) if code.base else []
        values, model = code.decode([p.values if p.base is None else p.base for p in tensors]), for_export(like, 0)
    elif description is None:
        raise ValueError("These bytes are no .nib file. If they are a code's `data`, pass its architecture as `like`.")
    elif isinstance(base := description.get("base"), dict):
        raise ValueError(
            f"This code is a patch, which holds only the change from a base: {str(base.get('name'))[:200]!r}. Pass "
            "that model as `like`."
        )
    elif description.get("model") is None:
        raise ValueError(
            "The file's model has layers or functions that are not Keras' own. Build it, and pass it as `like`."
        )
    else:
        code = Stream.unpack(data, description["shapes"])
        values, model = code.decode(), architecture.build(description["model"], description["shapes"])
    if code.notes:
        architecture.set_vocabularies(model, container.inflated(code.notes))
    assign(model, values)
    return model


def read(source: Any) -> tuple[dict[str, Any], bytes]:
    """Returns the description and the code of a .nib file, from its path or its bytes."""
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, bytes | bytearray | memoryview):
            raise ValueError(f"Expected the path of a .nib file, or bytes such as `code.data`. Received: {source!r}")
        return container.unpack(bytes(source))
    path = Path(source).expanduser()
    path = path / CODE_FILE if path.is_dir() else path
    with path.open("rb") as file:
        if file.read(len(container.MAGIC)) != container.MAGIC or path.stat().st_size > container.MOST_BYTES:
            raise ValueError(f"{path} is no .nib file. Pass one that `Code.save` or a command wrote.")
        return container.unpack(container.MAGIC + file.read())


def assign(model: keras.Model, values: list[np.ndarray]) -> None:
    """Sets the tensors of a stock model."""
    for (_, variable), tensor in zip(parts.variables(model), values, strict=True):
        variable.assign(tensor.astype(variable.dtype, copy=False))
    for normalization in structure.find(model, keras.layers.Normalization):
        normalization.finalize_state()
