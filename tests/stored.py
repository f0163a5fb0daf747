"""One small model for each kind of thing that users save.

`python tests/stored.py FOLDER`, with a release on the path, writes that release's files and what they gave there.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers
from support import as_numpy, chain, dense_net, normal

import nib_tfp
from nib_tfp.layers import ActivationBottleneck, GaussianLatent, Noisy, NoisyConv2D, NoisyDense

X, Y = normal(24, 4), np.arange(24) % 3
LOSS = "sparse_categorical_crossentropy"


@keras.saving.register_keras_serializable("tests")
class Stored(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.head = layers.Dense(4, "relu"), layers.Dense(3, "softmax")

    def call(self, x):
        return self.head(self.hidden(x))


class WithoutConfig(Stored):
    def __init__(self, function):
        super().__init__()
        self.function = function.__call__


def called(model):
    model(X)
    return model


def small():
    return dense_net(width=4)


def functional():
    x, shared = keras.Input((4,)), layers.Dense(4, "tanh")
    return keras.Model(x, small()(layers.BatchNormalization()(shared(shared(x)) + x)))


def tied():
    x, shared = keras.Input((4,)), layers.Dense(2)
    steps = layers.TimeDistributed(shared)(layers.Reshape((2, 2))(x))
    return keras.Model(x, layers.Dense(3, "softmax")(shared(steps[:, 0])))


def trained(frozen=False):
    model = small()
    model.compile(keras.optimizers.Adam(0.05), LOSS)
    model.fit(X, Y, epochs=3, verbose=0)
    model.layers[0].trainable = not frozen
    return model


def vae(**settings):
    code = layers.Dense(1 if settings.get("latent_bits") else 2)
    return nib_tfp.VAE(chain(code), keras.Sequential([keras.Input((1,)), layers.Dense(4)]), **settings)


def drop_in():
    pictures = [layers.Reshape((2, 2, 1)), NoisyConv2D(2, 2, padding="same", bits=2), layers.Reshape((4, 2))]
    codes = [Noisy(layers.GRU(4), bits=2), GaussianLatent(2.0), ActivationBottleneck(2)]
    return chain(*pictures, *codes, NoisyDense(3, "softmax", scale="learned", train_size=24))


def tunable():
    model = small()
    model.compile("adam", LOSS)
    return model


convert = nib_tfp.bottleneck
#: These are stored as `.keras` files and as `.weights.h5` files.
MODELS = {
    "capped": lambda: convert(small()),
    "gaussian": lambda: convert(small(), 2, prior="gaussian", train_size=24),
    "improper": lambda: convert(small(), noise_scale=0.1, prior="improper"),
    "learned": lambda: convert(small(), scale="learned", train_size=24),
    "total_bits": lambda: convert(small(), total_bits=300),
    "some_layers": lambda: convert(small(), {"head": 2}, layers=["head"]),
    "deep": lambda: convert(chain(*[layers.Dense(4, "tanh") for _ in range(2)], small())),
    "functional": lambda: convert(functional()),
    "subclassed": lambda: convert(called(Stored())),
    "trained": lambda: convert(trained()),
    "declared": lambda: convert(trained(frozen=True), pretrained=True),
    "vae": lambda: convert(vae(), 2, prior="gaussian", train_size=24),
    "vae_capped_latent": lambda: convert(vae(latent_bits=1.0, likelihood="gaussian")),
    "drop_in": drop_in,
}
ONLY_WEIGHTS = {"tied": lambda: convert(tied()), "without_config": lambda: convert(called(WithoutConfig(abs)))}
TABLE = ["--data", "rows.csv", "--width", "4", "--hidden-layers", "1", "--steps", "50", "--draws", "0"]
ROWS = "size,town,price,dear\n" + "".join(
    f"{i % 17}.5,{'ab'[i % 2]},{100 + 3 * (i % 17) + 9 * (i % 2) + i / 50},{['no', 'yes'][i % 17 > 8]}\n"
    for i in range(60)
)
COLUMNS = {"size": np.array([[3.0], [np.nan], [12.0]], "float32"), "town": np.array([["a"], ["b"], ["c"]], object)}


def data(model):
    return (np.abs(X) % 1, None) if isinstance(model, nib_tfp.VAE) else (X, Y)


def train(model, epochs=1):
    if not model.compiled:
        model.compile(keras.optimizers.Adam(0.05), None if isinstance(model, nib_tfp.VAE) else LOSS)
    model.fit(*data(model), epochs=epochs, verbose=0)
    return model


def observe(model, x=None):
    """Returns the outputs at the mean weights and under noise, and the bits."""
    x, summary = data(model)[0][:4] if x is None else x, nib_tfp.report(model)
    return {
        "mean_weights": as_numpy(model(nib_tfp.batches.as_tensors(x))).tolist(),
        "draws": nib_tfp.predict(model, x, 2, seed=0).mean.tolist(),
        "bits": [summary.nominal_bits, summary.realized_bits],
    }


def tuner(folder):
    import keras_tuner

    hypermodel = nib_tfp.tuning.CapacityHyperModel(tunable)
    return keras_tuner.RandomSearch(hypermodel, "val_loss", 2, seed=1, directory=folder, project_name="tuner")


def write(folder):
    import contextlib

    from train import table

    found = {}
    for name, make in (MODELS | ONLY_WEIGHTS).items():
        keras.utils.set_random_seed(0)
        model = train(make(), epochs=5)
        model.save_weights(folder / f"{name}.weights.h5")
        if name in MODELS:
            model.save(folder / f"{name}.keras")
        found[name] = observe(model)
    nib_tfp.export(model := train(MODELS["capped"]()), folder / "averaged", draws=3)
    found["averaged"] = observe(model) | {"stock": as_numpy(keras.models.load_model(folder / "averaged")(X)).tolist()}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("rows.csv").write_text(ROWS)
        for target, other in (("price", "dear"), ("dear", "price")):
            table.main([*TABLE, "--target", target, "--ignore", other, "--output", str(folder / f"table_{target}")])
            found[f"table_{target}"] = observe(nib_tfp.load(folder / f"table_{target}"), COLUMNS)
        (search := tuner("runs")).search(X, Y, epochs=2, validation_split=0.25, verbose=0)
        found["tuner"] = observe(search.get_best_models()[0])
        shutil.copytree("runs/tuner", folder / "tuner")
    (folder / "expected.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    write(Path(sys.argv[1]).resolve())
