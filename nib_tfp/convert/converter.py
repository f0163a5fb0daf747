"""One call that makes any Keras model noisy."""

import collections
import dataclasses
import math
import random
from collections.abc import Collection, Mapping
from typing import Any

import keras

from nib_tfp.accounting import exposure, seen, shares
from nib_tfp.arguments import positive
from nib_tfp.backend import tracing
from nib_tfp.convert import posterior
from nib_tfp.convert.noisy_models import NoisyFunctional, NoisySequential, NoisyTask, NoisyWhole
from nib_tfp.convert.stripping import strip_weights
from nib_tfp.graph import copying, edges, fingerprints, hub, structure, tasks
from nib_tfp.layers import Noisy
from nib_tfp.layers.noise.options import OPTION_NAMES, Options
from nib_tfp.layers.noise.weight import DECLARED, FRESH, TRAINED, Learning
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.layers.planning import defaults, plan
from nib_tfp.vae.model import VAE

_TRAINING_HOOKS = ("train_step", "test_step", "compute_loss")


def bottleneck(
    model: keras.Model,
    bits: shares.Bits | None = None,
    *,
    price: float | None = None,
    total_bits: float | None = None,
    layers: Collection[str] | None = None,
    output_scale: bool | None = None,
    seed: int | None = None,
    **options: Any,
) -> keras.Model:
    """Returns a copy of a built `model` whose trainable weights pass through noise. The original is untouched.

    `fit` learns each tensor's bits, unless you set them, the noise, the prior or its scale. A keras-hub task's copy
    starts with its preprocessor, so every call takes raw images or strings.

    Args:
        bits: Fixes the capacity per parameter: one number, or numbers by layer name. Layers that are not named get
            fixed bits from their fan-in and the network's depth, so `bits={}` gives those to all.
        price: The nats of training loss, over all examples, that a nat of capacity must save. By default `fit` finds
            it on validation data, and ends on the best round. Without any, it is 0.05, or less in a short run. With a
            price, the layers that `bits` does not name learn theirs.
        total_bits: The capacity of the whole model, in place of `bits`. `fit` learns each tensor's share of it, unless
            the prior or its scale is your own choice.
        layers: The names of the layers to make noisy. By default, all.
        output_scale: Whether a fresh last layer gets a stored gain and offset (see `adapt`). By default it does,
            unless the prior or its scale is your own choice.
        seed: Makes the noise repeatable.
        **options: Those of `layers.Noisy`: `noise_scale`, `prior`, `prior_scale`, `scale`, `beta`, `train_size`,
            `pretrained` and `warmup_steps`. A fresh network of over 3 layers warms up for 300 steps, unless you set
            `bits`. `pretrained` also takes layer names: True for those layers, and False for all others. To go on with
            new data, `prior="posterior"` makes each weight's distribution in a learned-scale `model` its prior.

    >>> import nib_tfp
    >>> model = keras.Sequential([keras.Input((99,)), keras.layers.Dense(10, activation="softmax")])
    >>> round(nib_tfp.report(bottleneck(model, total_bits=500)).nominal_bits)
    500
    """
    if unknown := sorted(set(options) - set(OPTION_NAMES)):
        raise ValueError(f"Unknown options {unknown}. Choose from: {', '.join(OPTION_NAMES)}")
    if follows := options.get("prior") == "posterior":
        check(model)
        options = posterior.options_after(model, options, bits)
    pretrained = options.get("pretrained")
    named = [pretrained] if isinstance(pretrained, str) else pretrained if isinstance(pretrained, Collection) else None
    if named is not None:
        options["pretrained"] = None
    settings = Options(None if isinstance(bits, Mapping) else bits, **options)
    if total_bits is not None and (bits is not None or settings.noise_scale or not settings.prior_type.is_proper):
        raise ValueError(
            "`total_bits` sets the noise. It goes with neither `bits`, `noise_scale` nor an improper prior."
        )
    if isinstance(bits, Mapping) and settings.noise_scale:
        raise ValueError("`bits` and `noise_scale` both set the noise. Pass only one of them.")
    terms = _terms(settings, bits, price, total_bits)
    check(model)
    task = tasks.description(model) if tasks.is_task(model) else model.task if isinstance(model, NoisyTask) else None
    model = tasks.unfolded(model)
    # Converting again starts from the mean weights, so that noise never stacks.
    source = strip_weights(model) if structure.find(model, Noisy) else model
    if source is not model and structure.find(source, Noisy):
        raise ValueError(f"Model '{model.name}' creates noisy layers itself. Use nib_tfp.set_capacity to change them.")
    if hook := own_hook(source):
        if price is not None:
            raise ValueError(f"{type(model).__name__} has its own `{hook}`, so it cannot learn its bits. Pass `bits`.")
        terms = {}
    if output_scale is None:
        output_scale = settings.prior_type.caps and settings.prior_scale is None
    may_warm_up = not bits and settings.prior_type.caps and not {"noise_scale", "warmup_steps"} & set(options)
    converter = _Converter(source, settings, [layers] if isinstance(layers, str) else layers, seed, may_warm_up)
    # A noisy model may have trained on the very data that comes next, so only its earlier declarations stand.
    vouched = None if source is model else _declarations(model)
    if named is not None or settings.pretrained:
        converter.declare(source, named, vouched)
    if follows:
        posterior.make_prior(converter.past, source, model)
    converter.is_task = task is not None
    if isinstance(source, VAE):
        # An encoder's bits are no part of the model of the data, and a price would silence it before it has learned.
        encoder = converter.convert(source.encoder, False, {} if "price" in terms else terms)
        noisy = source.with_halves(encoder, converter.convert(source.decoder, False, terms))
    else:
        noisy = converter.convert(source, output_scale, terms)
    if isinstance(noisy, NoisyTask):
        noisy.describe(task)
    wrappers = structure.find(noisy, Noisy)
    if not wrappers:
        raise ValueError(f"Model '{model.name}' has no trainable weights in the chosen layers. Unfreeze some.")
    if "total" in terms:
        shares.start_sharing(noisy, terms["total"])
    elif total_bits is not None or isinstance(bits, Mapping):
        shares.set_capacity(noisy, bits, total_bits)
    _refuse_broken_ties(model, noisy)
    if named is not None or settings.pretrained:
        wrappers[0].declared = _declarable(noisy, named, vouched)
    copying.copy_compilation(model, noisy)
    seen.pass_on(model, noisy)
    return noisy


def _terms(options: Options, bits: Any, price: float | None, total_bits: float | None) -> dict[str, Any]:
    """Returns what the bits are learned under, if they are."""
    can_learn = options.prior_type.caps and not (options.bits or options.noise_scale or options.prior_scale)
    if price is None and (not can_learn or bits is not None):
        return {}
    if price is None:
        return {"price": None} if total_bits is None else {"total": positive("total_bits", total_bits)}
    if total_bits is not None or not can_learn:
        raise ValueError(
            "`price` sets the noise, under the capped prior. Leave out `total_bits`, `noise_scale`, `prior`, "
            "`prior_scale`, `scale`, and `bits` unless it names layers."
        )
    return {"price": positive("price", price)}


def own_hook(model: keras.Model) -> str | None:
    """Returns the name of a part of training that the model's class has rewritten."""
    owners = {name: getattr(type(model), name).__module__ for name in _TRAINING_HOOKS}
    return next((name for name, owner in owners.items() if not owner.startswith(("keras.", "nib_tfp."))), None)


def check(model: keras.Model) -> None:
    """Refuses anything but a model that has weights."""
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras 3 model. For one layer, use layers.Noisy. Received: {model!r}")
    if not model.built and not (isinstance(model, VAE) and model.weights):
        raise ValueError(
            f"Model '{model.name}' has no weights yet. Build it first: give it a keras.Input, or call it on a batch."
        )
    if not model.weights:
        raise ValueError(f"Model '{model.name}' has no weights, so there is nothing to limit.")


def _refuse_broken_ties(model: keras.Model, noisy: keras.Model) -> None:
    """Only a user's own code can hold a weight in a way that the copy does not follow."""
    if structure.custom_objects(noisy):
        original = {key: weight.path for weight in model.weights for key in tracing.identities(weight)}
        if tied := [item for item in exposure.read(noisy) if item.identity in original]:
            raise ValueError(
                f"A function or Lambda layer reads {original[tied[0].identity or 0]}, and its copy would go on reading "
                "the original without noise. Use a subclass of Layer that holds the other layer as an attribute."
            )


def _declarations(model: keras.Model) -> set[str]:
    """Returns the fingerprints of all that was declared, in a noisy model, to come from other data."""
    centres = {fingerprints.digest(weight.centre) for weight in noisy_weights(model) if weight.origin == DECLARED}
    return centres.union(*(layer.declared for layer in structure.find(model, Noisy)))


def _declarable(model: keras.Model, names: Collection[str] | None, vouched: set[str] | None) -> tuple[str, ...]:
    """Returns the fingerprints of what has no noise in the named layers, or in all."""
    tops = [layer for layer in structure.walk(model) if layer.name in (names or ())]
    inside = {part.name for top in tops for part in (*structure.walk(top), *dict(structure.owners(top)))}
    items = [item for item in exposure.check(model).unprotected if names is None or item.name.split("/")[0] in inside]
    return tuple(i.fingerprint for i in items if i.fingerprint and (vouched is None or i.fingerprint in vouched))


class _Converter:
    """Converts the graphs of one model with the same options, seeds and knowledge of what was trained."""

    is_task = False

    def __init__(
        self, model: keras.Model, options: Options, names: Collection[str] | None, seed: int | None, may_warm_up: bool
    ) -> None:
        self.options, self.past = options, plan.Inspection.of(model, options.pretrained)
        self.chosen = None if names is None else set().union(*shares.variables_by_name(model, names).values())
        self.generative, self.may_warm_up = isinstance(model, VAE), may_warm_up
        self.seeds = random.Random(random.getrandbits(64) if seed is None else seed)

    def declare(self, model: keras.Model, names: Collection[str] | None, vouched: set[str] | None) -> None:
        """Centres the named layers, or all, on their present weights. Any others are fresh."""
        # A layer without weights can hold a vocabulary or constants, so its name is no mistake.
        others = {layer.name for layer in structure.walk(model) if not layer.weights}
        found = shares.variables_by_name(model, [name for name in names or () if name not in others])
        named = None if names is None else set().union(*found.values())
        for weight in model.weights:
            source = DECLARED if vouched is None or fingerprints.digest(weight) in vouched else TRAINED
            self.past.origins[id(weight)] = source if named is None or id(weight) in named else FRESH
        self.past.trained -= {key for key, source in self.past.origins.items() if source == FRESH}

    def convert(self, model: keras.Model, output_scale: bool, terms: dict[str, Any]) -> keras.Model:
        self.terms = terms
        hook, layers = own_hook(model), structure.leaves(model)
        parts = layers if structure.is_graph(model) else [owner for owner, _ in structure.owners(model)]
        depth = sum(any(map(defaults.is_kernel, part.trainable_weights)) for part in parts)
        kernels = [[w for w in weights if defaults.is_kernel(w)] for _, weights in structure.owners(model)]
        trained = [[w for w in weights if id(w) in self.past.trained] for weights in kernels]
        self.network = defaults.Network(depth, self.generative, sum(any(w.trainable for w in ws) for ws in trained))
        # Trained layers bear their noise from the first step, and a fine-tune may be shorter than any warm-up.
        is_tuned = DECLARED in self.past.origins.values() or (self.options.pretrained is None and any(trained))
        self.warms_up = self.may_warm_up and self.network.is_deep and not is_tuned
        self.gain_ceiling = self.network.gain_ceiling(parts) if self.options.prior_type.caps else math.inf
        uses = collections.Counter(id(weight) for layer in layers for weight in layer.weights)
        is_separable = structure.is_graph(model) and set(uses.values()) <= {1} and len(uses) == len(model.weights)
        if is_separable:
            heads = edges.heads(model) if output_scale and not hook else []
            kinds = (
                (type(model), type(model))
                if hook
                else (NoisySequential, NoisyTask if self.is_task else NoisyFunctional)
            )
            try:
                return copying.rebuild(model, lambda layer: self._wrap(layer, any(layer is h for h in heads)), kinds)
            except TypeError:
                if not hook:
                    raise
        if hook:
            raise ValueError(
                f"{type(model).__name__} has its own `{hook}`, which a converted copy could not run. Convert the "
                "networks inside it and construct it around those, or wrap its layers in nib_tfp.layers.Noisy."
            )
        whole = self._wrap(model, output_scale)
        return NoisyWhole(whole, name=model.name) if isinstance(whole, Noisy) else whole

    def _wrap(self, layer: keras.Layer, is_head: bool) -> keras.Layer:
        copy = copying.copy_layer(layer)
        pairs = list(zip(*([w for _, ws in structure.owners(m) for w in ws] for m in (layer, copy)), strict=True))
        for weight in (new for _, new in pairs if new.name == hub.UNSAVED):
            weight.trainable = False
        past = self.past.for_copies(pairs)
        chosen = {id(new) for old, new in pairs if self.chosen is None or id(old) in self.chosen}
        plans = plan.plan_tensors(copy, self.options, past, self.network, chosen)
        if not plans:
            return copy
        if is_head:
            plan.plan_output_scale(copy, self.options, plans, past, self.gain_ceiling)
        for tensor in plans if "price" in self.terms else ():
            # No few examples can pay for the bits of a deep base, so a price would turn all of its freedom into noise.
            is_base = tensor.learning_spread is None and self.network.trained_depth > defaults.SHALLOW_DEPTH
            tensor.learning = int(Learning.FIXED if is_base and self.terms["price"] is None else Learning.TO_PRICE)
        tensors, seed = [dataclasses.asdict(tensor) for tensor in plans], self.seeds.getrandbits(31)
        options = dataclasses.asdict(self.options)
        if self.warms_up:
            options["warmup_steps"] = defaults.WARMUP_STEPS
        return Noisy(copy, **options, tensors=tensors, past=past, terms=self.terms, seed=seed, name=layer.name)
