"""One process of a data-parallel `fit` on JAX: python in_parallel.py PROCESSES RANK PORT"""

import json
import sys

import jax
import keras
import numpy as np
import tensorflow as tf

import nib_tfp

count, rank, port = map(int, sys.argv[1:])
if count > 1:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    keras.distribution.initialize(f"localhost:{port}", count, rank)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
keras.utils.set_random_seed(0)
found = {}
# All rows are equal, so only their noise tells them apart, and their order does not count.
rows = tf.data.Dataset.from_tensor_slices((np.ones((32, 4), "float32"), np.ones((32, 1), "float32"))).batch(16)
for name, options in {"penalty": {"prior": "gaussian", "train_size": 8}, "learned bits": {}}.items():
    plain = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model = nib_tfp.bottleneck(plain, seed=1, **options)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    losses = model.fit(rows, epochs=3, shuffle=False, verbose=0).history["loss"]
    found[name] = [*losses, nib_tfp.report(model).nominal_bits, *model.get_weights()[0].ravel().tolist()]
print(json.dumps(found))
