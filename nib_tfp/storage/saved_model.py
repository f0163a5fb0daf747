"""A stock model as a TensorFlow SavedModel."""

import keyword
import re
from pathlib import Path
from typing import Any

import keras

from nib_tfp import backend
from nib_tfp.graph import edges, structure


def write(stock: keras.Model, folder: Path) -> None:
    """Writes the endpoint `serve`, and a default signature with named inputs and outputs."""
    tf = backend.tf
    symbols = structure.input_specs(stock)
    flat_inputs = keras.tree.flatten(symbols)
    named_inputs = zip(flat_inputs, identifiers([x.name for x in flat_inputs]), strict=True)
    specs = keras.tree.pack_sequence_as(symbols, [tf.TensorSpec(x.shape, x.dtype, name) for x, name in named_inputs])

    @tf.function(input_signature=[specs])  # Both endpoints share this one graph.
    def serve(inputs: Any) -> Any:
        return stock(inputs, training=False)

    def named(inputs: Any) -> dict[str, Any]:
        outputs = serve(inputs)
        flat = keras.tree.flatten(outputs)
        names = [getattr(layer, "name", "") for layer in edges.output_layers(stock)]
        if isinstance(outputs, dict) and len(outputs) == len(flat):
            return outputs
        if not structure.is_graph(stock) or len(set(names)) != len(flat):
            names = [f"output_{i}" for i in range(len(flat))]
        return dict(zip(identifiers(names, for_inputs=False), flat, strict=True))

    archive = keras.export.ExportArchive()
    structure.track_once(archive, stock)
    serve.get_concrete_function()
    archive.add_endpoint("serve", serve)
    archive.add_endpoint("serving_default", named, input_signature=[specs])
    try:
        archive.write_out(str(folder), verbose=False)
    except tf.errors.OpError as error:
        raise OSError(f"The SavedModel could not be written: {error.message}") from error


def identifiers(names: list[str], for_inputs: bool = True) -> list[str]:
    """Returns distinct names that a signature takes. Its inputs become the parameters of a Python method."""
    found: list[str] = []
    for name in (re.sub(r"\W", "_", name, flags=re.ASCII) for name in names):
        while name in found or (for_inputs and (keyword.iskeyword(name) or name == "self" or not name[:1].isalpha())):
            name = f"input_{name}" if for_inputs else f"{name}_"
        found.append(name)
    return found
