"""A rare class's threshold on a card, and in a code."""

from typing import Any

import keras
import numpy as np

from nib_tfp.coding import architecture
from nib_tfp.coding.code import Code
from nib_tfp.coding.stream import Entry, Stream
from nib_tfp.tables.decisions import Rule, rare_class
from train.data.dataset import Data

#: With its header, a threshold of this many bits takes this many whole bytes of a code.
_WIDTH, BYTES = 23, 4
_LAYER = "threshold"


def on_test(rule: Rule, outputs: np.ndarray, data: Data) -> tuple[dict[str, Any], list[str]]:
    """Returns the card's entries and the summary's lines on a rare class, if there is one."""
    from sklearn.metrics import roc_auc_score

    shares = np.bincount(np.asarray(data.train.y), minlength=outputs.shape[1]) / len(data.train)
    if (rare := rare_class(shares) if rule.rare is None else rule.rare) is None:
        return {}, []
    name, truth, flagged = (data.classes or [])[rare], data.test.y == rare, rule.decide(outputs) == rare
    entries: dict[str, Any] = {"rare_class": name, "threshold": None if rule.rare is None else rule.threshold}
    entries["test_auc"] = auc = float(roc_auc_score(truth, outputs[:, rare])) if np.ptp(truth * 1) else None
    lines = [f"{name!r} is rare. " + (f"Its AUC is {auc:.3f}." if auc is not None else "No test example has it.")]
    if rule.rare is not None:
        lines.append(
            f"It is predicted from a probability of {rule.threshold:.3g}, the threshold with the best F1 on validation "
            f"data. Of the {flagged.sum():,} test examples that this flags, {np.sum(flagged & truth):,} have it."
        )
    return entries, lines


def rule_on(card: dict[str, Any]) -> Rule:
    """Returns the rule that `on_test` wrote down."""
    if (threshold := card.get("threshold")) is None:
        return Rule()
    if not isinstance(threshold, float) or card.get("rare_class") not in (card["classes"] or ()):
        raise ValueError("The card's threshold or its rare class is damaged. Restore the file.")
    return Rule(card["classes"].index(card["rare_class"]), threshold)


def with_threshold(code: Code, threshold: float) -> Code:
    """Returns the code with one more weight: that of a last PReLU, which leaves probabilities as they are."""
    stream, entry = Stream.unpack(code.data, architecture.shapes(code.like)), Entry((1,), width=_WIDTH)
    entry.set_numbers(np.array([threshold]))
    stream.entries.append(entry)
    outputs = keras.layers.PReLU(shared_axes=[1], name=_LAYER)(code.like.outputs[0])
    return Code(stream.pack(), keras.Model(code.like.input, outputs, name=code.like.name))


def threshold_in(decoded: keras.Model) -> float | None:
    """Returns the threshold of a model that such a code decodes to."""
    last = decoded.layers[-1]
    return float(last.get_weights()[0][0]) if isinstance(last, keras.layers.PReLU) else None
