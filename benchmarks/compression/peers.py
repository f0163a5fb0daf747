"""A plainly trained network through other coders. As with our codes, its architecture and names are not counted."""

import gzip
import itertools
import subprocess
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from train.data.dataset import Data
from train.jobs.supervised import run_model

Point = dict[str, float]


def error(model: keras.Model, data: Data) -> float:
    return float(np.mean(run_model(model, data.test.x).argmax(1) != data.test.y))


def nncodec(model: keras.Model, data: Data, python: str) -> list[Point]:
    """Returns a point for each setting. Its bytes are those beyond the stream for weights of 0."""
    trained, points = model.get_weights(), []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(source := Path(folder, "weights.npz"), *trained)
        script, target = Path(__file__).with_name("nnc.py"), Path(folder, "decoded.npz")
        subprocess.run([python, script, source, target], check=True, stdout=subprocess.DEVNULL)
        with np.load(target) as decoded:
            for i in itertools.takewhile(lambda i: f"{i}_bytes" in decoded, itertools.count()):
                model.set_weights([decoded[f"{i}_{j}"] for j in range(len(trained))])
                points.append({"bytes": int(decoded[f"{i}_bytes"]), "error": error(model, data)})
    model.set_weights(trained)
    return points


def lite(model: keras.Model, data: Data) -> list[Point]:
    """Returns the point of TensorFlow Lite's int8, with gzip over its weights, biases and scales."""
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in data.train.x[:200])
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    source, target = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    interpreter.resize_tensor_input(source, data.test.x.shape)
    interpreter.allocate_tensors()
    layers = [op for op in interpreter._get_ops_details() if op["op_name"] in ("CONV_2D", "FULLY_CONNECTED")]
    details, parts = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}, []
    for _, kernel, bias in (op["inputs"] for op in layers):
        parts += [interpreter.get_tensor(kernel), details[kernel]["quantization_parameters"]["scales"]]
        parts += [interpreter.get_tensor(bias)] if bias >= 0 else []
    interpreter.set_tensor(source, data.test.x)
    interpreter.invoke()
    size = len(gzip.compress(b"".join(part.tobytes() for part in parts)))
    return [{"bytes": size, "error": float(np.mean(interpreter.get_tensor(target).argmax(1) != data.test.y))}]
