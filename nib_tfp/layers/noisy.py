"""The one noise mechanism."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import keras

from nib_tfp.graph import hub, scope, structure
from nib_tfp.layers.noise import rates, shortcuts
from nib_tfp.layers.noise.options import OPTION_NAMES, Options
from nib_tfp.layers.noise.progress import Progress
from nib_tfp.layers.noise.stochastic import Noise, Stochastic
from nib_tfp.layers.noise.weight import MOVING, NoisyWeight, OutputScale
from nib_tfp.layers.planning import defaults, plan


@keras.saving.register_keras_serializable("nib_tfp")
class Noisy(Stochastic):
    """Passes every trainable weight of `layer` through Gaussian noise, which limits what it can learn.

    The layer is noisy with `training=True` and runs on its mean weights otherwise. It takes the same arguments as
    `layer`, and uses that layer's variables. `noisy_weights` has each tensor's `posterior` and `prior`.

    Args:
        layer: Any Keras layer or model.
        bits: The capacity per parameter; `inf` for no noise. By default 1, or up to 4 for a small convolution.
        noise_scale: The noise's standard deviation, in place of `bits`.
        prior: "capped" holds the weights within the prior, so the bits are a guarantee. "gaussian" adds the prior
            to the loss and needs `train_size`. "improper" is noise alone.
        prior_scale: The prior's standard deviation. By default 1 / sqrt(fan-in); for trained weights a quarter of
            their size.
        scale: "fixed", or "learned" for a scale per weight, trained under `beta` times the KL. Needs `train_size`.
        beta: The weight of that KL.
        train_size: The number of training examples.
        pretrained: None centres the prior on the present weights if they look trained, and else on the initializer's
            constant part. False always does the latter. True always does the former, and declares for `certify`
            that the weights came from other data.
        warmup_steps: The noise in training grows to its full scale over this many steps. Predictions, reports and
            certificates always use the full scale.
        seed: Makes the noise repeatable.

    >>> layer = Noisy(keras.layers.LSTM(4), bits=1)
    >>> tuple(layer(keras.ops.ones((2, 5, 3)), training=True).shape)
    (2, 4)
    """

    trainable: bool

    def __init__(self, layer: keras.Layer, bits: float | None = None, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"`layer` must be a Keras layer, such as keras.layers.Dense(8). Received: {layer!r}")
        if structure.find(layer, Noisy):
            raise ValueError(f"Layer '{layer.name}' is noisy already. Use nib_tfp.set_capacity to change its bits.")
        options = Options(bits, **{name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs})
        plans, past, declared = kwargs.pop("tensors", None), kwargs.pop("past", None), kwargs.pop("declared", ())
        terms = kwargs.pop("terms", None)
        # Keras routes masks and training flags by the signature of `call`, so ours has to be the layer's.
        self.call = _with_signature_of(layer, self._run)
        # Noise and scales stay in the variables' precision, whatever the layer computes in.
        super().__init__(**{**kwargs, "dtype": layer.variable_dtype, "autocast": False})
        self.layer = layer
        self.options = options
        #: Fingerprints of state outside the noise that the user declared to come from other data.
        self.declared: tuple[str, ...] = tuple(declared)
        #: What the model's bits are learned under, if they are: a "price", None for `fit` to find, or a "total".
        self.terms: dict[str, Any] = dict(terms or {})
        self.rates: Any = None
        self.noisy_weights: tuple[NoisyWeight, ...] = ()
        self.supports_masking = layer.supports_masking
        self.supports_jit = self.supports_jit and layer.supports_jit
        self._plans = None if plans is None else tuple(plan.TensorPlan(**tensor) for tensor in plans)
        self.progress = Progress(layer, self.seed_generator, options.warmup_steps)
        is_new = layer.built and plans is None
        self._past = past or (plan.Inspection.of(layer, options.pretrained) if is_new else plan.Inspection())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built and (self._plans is None or not self.layer.built):
            # Only a call tells a layer with several inputs all of its shapes.
            symbolic_args, symbolic_kwargs = structure.symbolic((args, kwargs))
            self.layer(*symbolic_args, **symbolic_kwargs)
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Any = None) -> None:
        if self.noisy_weights:
            return
        if not self.layer.built:
            self.layer.build(input_shape)
        self._plans = self._plans or tuple(plan.plan_tensors(self.layer, self.options, self._past, defaults.Network()))
        if not self._plans:
            raise ValueError(f"Layer '{self.layer.name}' has no trainable weights to add noise to. Use it unwrapped.")
        self.noisy_weights = plan.create_weights(self, self.layer, self.options, list(self._plans), self._past)
        if self.terms:
            self.rates = rates.Rates(len(self._plans), self.variable_dtype)
        self.input_spec = self.layer.input_spec
        self._past = plan.Inspection()
        self._weight_count = len(self.layer.weights)
        if not self.trainable:
            self.trainable = False  # Reaches the wrapped layer.

    def _run(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        noise = self.next_noise(training, self.options.warmup_steps)
        is_learning = self.rates is not None and noise is not None and not self.is_drawing
        for weight in self.noisy_weights if is_learning and MOVING.get() else ():
            weight.record()
        with rates.moving([self] * is_learning):
            return self._run_with(noise, args, {**kwargs, "training": training})

    def _run_with(self, noise: Noise | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_pinned and shortcuts.is_plain(self.layer, self.noisy_weights):
            outputs = shortcuts.call(self.layer, self.noisy_weights, args[0] if args else kwargs.get("inputs"), noise)
            if outputs is not None:
                return outputs
        values = {
            id(weight.variable): keras.ops.zeros(weight.variable.shape)
            if self.is_pinned
            else weight.value(noise and noise.key)
            for weight in self.noisy_weights
        }
        bindings = [(v, values.get(id(v), v.value), v) for v in scope.all_state(self.layer)]
        outputs = scope.run_on(self, bindings, lambda: self.layer(*args, **kwargs))
        if len(self.layer.weights) != self._weight_count:
            raise ValueError(
                f"Layer '{self.layer.name}' created weights after it was built, so they have no noise. "
                "Create them in its `build` method, or call it or `enable_lora` before you convert or wrap it."
            )
        return outputs

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            f"Layer '{self.name}' is noisy and cannot be quantized. Call `quantize` on nib_tfp.strip(model)."
        )

    def inner_model(self) -> keras.Layer:
        return self.layer

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        if "training" not in inspect.signature(self.layer.call).parameters:
            kwargs.pop("training", None)
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        tensors = [dataclasses.asdict(tensor) for tensor in self._plans or ()]
        for tensor, weight in zip(tensors, self.noisy_weights, strict=False):
            scales = keras.ops.convert_to_numpy(weight.scales).tolist()
            tensor.update(
                prior_scale=scales[0], noise_scale=scales[1], origin=weight.origin, learning=int(weight.learning)
            )
        own = {"tensors": tensors or None, "declared": list(self.declared), "terms": dict(self.terms)}
        return {**super().get_config(), **dataclasses.asdict(self.options), **own, **self._layer_config()}

    def _layer_config(self) -> dict[str, Any]:
        setup = hub.setup(self.layer)
        return {"layer": keras.saving.serialize_keras_object(self.layer), **({"setup": setup} if setup else {})}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Noisy":
        if "layer" in config:
            config = dict(config)
            config["layer"] = hub.set_up(structure.deserialize_built(config["layer"]), config.pop("setup", {}))
        return cls(**config)


def noisy_weights(model: keras.Layer) -> list[NoisyWeight]:
    """Returns every noisy tensor of `model`, in the order of its layers."""
    return [weight for layer in structure.find(model, Noisy) for weight in layer.noisy_weights]


def output_scales(model: keras.Layer) -> list[OutputScale]:
    """Returns every stored gain and offset of `model` once."""
    return list(dict.fromkeys(weight.output_scale for weight in noisy_weights(model) if weight.output_scale))


def _with_signature_of(layer: keras.Layer, run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `run` with the signature of `layer.call`, plus `training` if that lacks it."""
    signature = inspect.signature(layer.call)
    parameters = list(signature.parameters.values())
    if "training" not in signature.parameters:
        training = inspect.Parameter("training", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*parameters, training], key=lambda parameter: parameter.kind)

    def call(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call
