"""Adding noise to activations, with a gradient that needs neither the noise kept nor the noise drawn again."""

from keras import ops

from nib_tfp import backend
from nib_tfp.backend import Tensor, kernels
from nib_tfp.layers.noise import generator


def perturb(mean: Tensor, spread: Tensor, key: Tensor, relu: bool = False) -> Tensor:
    """Returns `mean` plus noise, then rectified if `relu`. `spread` has the shape of `mean`, or 1 as its last size."""

    def forward(mean: Tensor, spread: Tensor) -> Tensor:
        return kernels.kernel(_noisy, {"mean": mean, "spread": spread, "key": key}, relu=relu)

    def gradient(upstream: Tensor, outputs: Tensor, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        passed = backend.tf.raw_ops.ReluGrad(gradients=upstream, features=outputs) if relu else upstream
        # A kernel of its own, so that a first layer, whose inputs need no gradient, never runs it.
        return passed, kernels.kernel(_to_spread, {"passed": passed, "noisy": outputs, "mean": mean, "spread": spread})

    return kernels.with_gradient(forward, gradient, mean, spread)


def _noisy(mean: Tensor, spread: Tensor, key: Tensor, relu: bool) -> Tensor:
    outputs = ops.cast(mean, spread.dtype) + spread * ops.cast(generator.normal(key, mean), spread.dtype)
    return ops.cast(ops.relu(outputs) if relu else outputs, mean.dtype)


def _to_spread(passed: Tensor, noisy: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    passed, noisy, mean = (ops.cast(tensor, spread.dtype) for tensor in (passed, noisy, mean))
    terms = passed * (noisy - mean)
    return ops.divide_no_nan(ops.sum(terms, axis=-1, keepdims=True) if spread.shape[-1] == 1 else terms, spread)
