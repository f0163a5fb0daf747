"""Training steps in Keras 3, with and without our noise, and in TensorFlow Probability's Keras 2 layers."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import nib_tfp
from benchmarks.speed.networks import TRAIN_SIZE, compile_model, network
from benchmarks.speed.workloads import Workload


def keras_step(workload: Workload, noise: str, xla: bool) -> Callable[[], Any]:
    """A custom training loop's step."""
    model, optimizer = network(workload, noise), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        outputs = model(x, training=True)
        return sum(model.losses) + (0 if workload.is_vae else _cross_entropy(y, outputs))

    return _step(workload, loss, optimizer, model.trainable_variables, xla)


def tfp_network(workload: Workload, estimator: str, learned: bool) -> tuple[Any, list[Any]]:
    """Returns a function to the outputs and the latent's KL, and its layers. A fixed scale is TFP's fastest setting."""
    import tensorflow_probability as tfp
    import tf_keras

    def fixed(dtype: Any, shape: Any, name: str, trainable: bool, add_variable: Any) -> Any:
        mean = add_variable(name=f"{name}_loc", shape=shape, dtype=dtype, trainable=trainable)
        scale = tf.fill(shape, 0.05) if estimator == "LocalReparameterization" else 0.05  # That one needs a matrix.
        return tfp.distributions.Independent(tfp.distributions.Normal(mean, scale), len(shape))

    options = {} if learned else {"kernel_posterior_fn": fixed}
    layers = []
    for kind, *sizes in workload.layers:
        if kind == "dense":
            layers.append(getattr(tfp.layers, f"Dense{estimator}")(*sizes, **options))
        elif kind == "conv":
            layers.append(
                getattr(tfp.layers, f"Convolution2D{estimator}")(
                    sizes[0], 3, sizes[1], "same", activation="relu", **options
                )
            )
        else:
            layers.append(tf_keras.layers.Flatten() if kind == "flatten" else None)

    def forward(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        kl = 0.0
        for layer in layers:
            if layer is None:
                mean, log_variance = tf.split(x, 2, -1)
                kl = tf.reduce_mean(tf.reduce_sum(mean**2 + tf.math.expm1(log_variance) - log_variance, -1)) / 2
            x = mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean)) if layer is None else layer(x)
        return x, kl

    forward(tf.constant(workload.data(2)[0]))
    return forward, [layer for layer in layers if layer is not None]


def tfp_step(workload: Workload, estimator: str, xla: bool, learned: bool = False) -> Callable[[], Any]:
    import tf_keras

    forward, layers = tfp_network(workload, estimator, learned)

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        outputs, kl = forward(x)
        kl += sum(term for layer in layers for term in layer.losses) / TRAIN_SIZE
        if workload.is_vae:
            return kl + tf.reduce_mean(tf.reduce_sum(tf.nn.softplus(outputs) - x * outputs, -1))
        return kl + _cross_entropy(y, outputs)

    variables = [variable for layer in layers for variable in layer.trainable_variables]
    return _step(workload, loss, tf_keras.optimizers.legacy.Adam(), variables, xla)


def our_prediction(workload: Workload, examples: int) -> Callable[[], Any]:
    model, x = compile_model(network(workload, "ours")), workload.data(examples)[0]
    return lambda: nib_tfp.predict(model, x, draws=32)


def tfp_prediction(workload: Workload, examples: int, estimator: str, xla: bool) -> Callable[[], Any]:
    forward, x = tfp_network(workload, estimator, learned=False)[0], tf.constant(workload.data(examples)[0])
    once = tf.function(lambda x: tf.nn.softmax(forward(x)[0]), jit_compile=xla, autograph=False)
    return lambda: np.mean([once(x) for _ in range(32)], axis=0)


def _cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def _step(workload: Workload, loss: Any, optimizer: Any, variables: list[Any], xla: bool) -> Callable[[], Any]:
    x, y = map(tf.constant, workload.data())

    @tf.function(jit_compile=xla, autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(x, y)
        optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))
        return value

    return lambda: step(x, y).numpy()
