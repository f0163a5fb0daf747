"""How many bits a model can hold, and what the noise leaves out."""

import dataclasses
import math
import re
from typing import Any

import keras

from nib_tfp.accounting import exposure, kept, shares
from nib_tfp.arguments import count
from nib_tfp.graph import structure
from nib_tfp.layers import ActivationBottleneck, Noisy
from nib_tfp.layers.noise.priors.base import PRIORS
from nib_tfp.layers.noise.weight import FRESH, ORIGINS, Learning, NoisyWeight
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.messages import some

#: A table of more layers than this joins some.
_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True)
class LayerBits:
    """One row of a `Report`."""

    name: str
    prior: str
    parameters: int
    nominal_bits: float
    realized_bits: float
    #: What the prior is centred on: "fresh" values, "trained" ones, or ones "declared" to come from other data.
    origin: str = "fresh"


@dataclasses.dataclass(frozen=True)
class Report:
    """A model's capacity, in bits. It prints as a table.

    Nominal bits are the capacity at the prior's scale, and realized bits at the size that the weights really have.
    For a learned scale both are the KL. The totals include `stored_bits`: numbers kept without noise.

    >>> Report((LayerBits("dense", "capped", 10, 20.0, 5.0),), 0, {}, {}, False, 4).bits_per_example
    5.0
    """

    layers: tuple[LayerBits, ...]
    stored_bits: int
    #: What can learn from data but has no noise: its name, and what kind of thing it is.
    unprotected: dict[str, str]
    #: The cap of each `ActivationBottleneck`, per unit and example.
    activation_bits: dict[str, float]
    pretrained: bool
    train_size: int | None
    #: The same for what was declared, with `pretrained`, to come from other data.
    declared: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Whether the total was learned from the data. It is then this run's description length, and no cap.
    learned: bool = False
    #: Whether the next `fit` is the first to learn it.
    will_learn: bool = False
    #: What calibration has learned. It changes no decision, and lies outside every total, code and certificate.
    calibration: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self.layers)

    @property
    def nominal_bits(self) -> float:
        return sum(row.nominal_bits for row in self.layers) + self.stored_bits

    @property
    def realized_bits(self) -> float:
        return sum(row.realized_bits for row in self.layers) + self.stored_bits

    @property
    def bits_per_example(self) -> float | None:
        return self.nominal_bits / self.train_size if self.train_size else None

    @property
    def doubts(self) -> list[str]:
        """Why the nominal total is not a bound on what one draw has learned."""
        reasons = {
            "some learned values have no noise": bool(set(self.unprotected.values()) - {exposure.UNSEEN}),
            "a call could not be checked": exposure.UNSEEN in self.unprotected.values(),
            "trained weights may have seen the data (if they did not, say so with `pretrained`)": any(
                row.origin == "trained" for row in self.layers
            ),
            **{doubt: True for row in self.layers if (doubt := PRIORS[row.prior].doubt)},
            "the bits were learned from the data": self.learned,
            "the capacity is infinite": math.isinf(self.nominal_bits),
        }
        return [reason for reason, holds in reasons.items() if holds]

    @property
    def guaranteed(self) -> bool:
        return not self.doubts

    def plot(self) -> Any:
        """Returns a Matplotlib figure of where the bits went, layer by layer: in all, and for each parameter."""
        from matplotlib.figure import Figure

        rows = _fewer(self.layers)
        figure = Figure(figsize=(8, 1.6 + 0.28 * len(rows)), layout="constrained")
        panels, places = figure.subplots(1, 2, sharey=True), range(len(rows))
        for axes, label in zip(panels, ("bits", "bits per parameter"), strict=True):
            each = [row.parameters if axes is panels[1] else 1 for row in rows]
            for kind, height in (("nominal", 0.8), ("realized", 0.35)):
                bits = [getattr(row, f"{kind}_bits") / size for row, size in zip(rows, each, strict=True)]
                axes.barh(places, [b if math.isfinite(b) else math.nan for b in bits], height, label=kind)
            axes.set_xlabel(label)
        panels[0].set_yticks(places, [row.name for row in rows], parse_math=False)
        panels[0].invert_yaxis()
        meaning = "a cap" if self.guaranteed else "a description length" if self.learned else "not a bound"
        figure.suptitle(f"{self.nominal_bits:,.0f} bits in all: {meaning}")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        return figure

    def __str__(self) -> str:
        rows = [dataclasses.astuple(row) for row in _fewer(self.layers)]
        if self.stored_bits:
            rows.append(("without noise", "stored", self.stored_bits // 32, self.stored_bits, self.stored_bits, ""))
        rows.append(("total", "", self.parameters, self.nominal_bits, self.realized_bits, ""))
        width = max(len(row[0]) for row in rows)
        lines = [
            f"{'layer':{width}}  {'prior':8}  {'start':8}  parameters  nominal bits  per parameter"
            "  realized bits  per parameter"
        ]
        lines += [
            f"{name:{width}}  {prior:8}  {start:8}  {size:10,}  {nominal:12,.0f}  {nominal / max(size, 1):13.3f}"
            f"  {realized:13,.0f}  {realized / max(size, 1):13.3f}"
            for name, prior, size, nominal, realized, start in rows
        ]
        if self.train_size:
            lines.append(
                f"{self.bits_per_example:,.1f} nominal bits for each of {self.train_size:,} training examples."
            )
        lines += [
            f"Activations of {name}: at most {bits:g} bits per unit, under a noise that `strip` and exports take out."
            for name, bits in self.activation_bits.items()
        ]
        for kind in dict.fromkeys(self.unprotected.values()):
            names = [name for name in self.unprotected if self.unprotected[name] == kind]
            lines += [f"Unprotected ({kind}): {name}" for name in (names if len(names) <= 4 else [some(names)])]
        if self.declared:
            lines.append(f"Declared to come from other data: {some(list(self.declared))}")
        if self.calibration:
            lines.append(f"Calibration, without noise and outside the total: {', '.join(self.calibration)}.")
        if self.learned:
            lines.append(f"Description length: {self.nominal_bits:,.0f} bits, as learned in this run.")
        if self.will_learn:
            lines.append("`fit` will learn the bits, and their total is then no cap. For one, pass `total_bits`.")
        if self.guaranteed:
            beyond = ", beyond what the declared values knew" * self.pretrained
            lines.append(
                f"Guarantee: one noisy draw holds at most {math.ceil(self.nominal_bits):,} bits about the data{beyond}."
            )
        else:
            lines.append(f"The total is not a bound: {'; '.join(self.doubts)}.")
        return "\n".join([*lines, "The figures are about noisy draws. They do not cover the mean weights."])


def report(model: keras.Layer, train_size: int | None = None) -> Report:
    """Returns the bits that each layer of `model` can hold; with `train_size`, also the bits per training example.

    >>> from nib_tfp.layers import NoisyDense
    >>> model = keras.Sequential([keras.Input((4,)), NoisyDense(2, bits=1), keras.layers.Dense(1, name="head")])
    >>> summary = report(model)
    >>> summary.parameters, round(summary.nominal_bits), list(summary.unprotected), summary.guaranteed
    (10, 10, ['head/kernel', 'head/bias'], False)
    """
    if not model.weights:
        raise ValueError(f"Model '{model.name}' has no weights yet. Build it, or call it on a batch.")
    weights, found = noisy_weights(model), exposure.check(model)
    sources = {weight.learning for weight in weights}
    return Report(
        layer_bits(model),
        shares.stored_bits(model),
        {item.name: item.kind for item in found.unprotected},
        {layer.name: layer.bits for layer in structure.find(model, ActivationBottleneck)},
        any(weight.origin != FRESH for weight in weights) or bool(found.declared),
        next((w.options.train_size for w in weights), None) if train_size is None else count("train_size", train_size),
        {item.name: item.kind for item in found.declared},
        Learning.PRICED in sources or (Learning.SHARED in sources and not shares.fills_total(model)),
        Learning.TO_PRICE in sources,
        tuple(getattr(kept.current(model), "names", ())),
    )


def layer_bits(model: keras.Layer) -> tuple[LayerBits, ...]:
    """Returns the rows of a report, without its check of what has seen the data."""
    groups: dict[tuple[int, str, int], list[NoisyWeight]] = {}
    for layer in structure.find(model, Noisy):
        blocks = {id(weight): block.name for block in _blocks(layer.layer) for weight in block.weights}
        for weight in layer.noisy_weights:
            name = blocks.get(
                id(weight.variable), weight.owner_name if isinstance(layer.layer, keras.Model) else layer.name
            )
            groups.setdefault((id(layer), str(name), weight.origin), []).append(weight)
    return tuple(
        LayerBits(
            name,
            weights[0].options.prior_type.name,
            sum(weight.size for weight in weights),
            sum(weight.nominal_bits for weight in weights),
            sum(weight.realized_bits for weight in weights),
            ORIGINS[origin],
        )
        for (_, name, origin), weights in groups.items()
    )


def _blocks(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the blocks of a keras-hub backbone. A stack of three or more of one class is opened too."""
    if not (isinstance(layer, keras.Model) and structure.is_from_hub(layer)):
        return []
    parts = [(part, structure.children(part)) for part in structure.children(layer)]
    is_stack = [len(inner) > 2 and len(set(map(type, inner))) == 1 for _, inner in parts]
    return [one for (part, inner), opens in zip(parts, is_stack, strict=True) for one in (inner if opens else [part])]


def _fewer(rows: tuple[LayerBits, ...]) -> list[LayerBits]:
    """Joins the rows of a long table whose names differ only in numbers, and then neighbours until it fits a screen."""
    groups: dict[tuple[str, ...], list[LayerBits]] = {}
    for row in rows:
        groups.setdefault((re.sub(r"\d+", "*", row.name), row.prior, row.origin), []).append(row)
    if len(groups) > _MOST_ROWS:
        groups, size = {}, math.ceil(len(rows) / _MOST_ROWS)
        for i, row in enumerate(rows):
            groups.setdefault((f"from {rows[i - i % size].name}", row.prior, row.origin), []).append(row)
    joined = [
        LayerBits(
            f"{name} ({len(alike)})" if len(alike) > 1 else alike[0].name,
            prior,
            sum(row.parameters for row in alike),
            sum(row.nominal_bits for row in alike),
            sum(row.realized_bits for row in alike),
            origin,
        )
        for (name, prior, origin), alike in groups.items()
    ]
    return joined if len(rows) > _MOST_ROWS else list(rows)
