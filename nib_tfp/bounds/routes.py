"""`certify`, which takes the route that suits what it is given."""

import dataclasses
from typing import Any

import keras

from nib_tfp.accounting import seen
from nib_tfp.batches import Examples
from nib_tfp.bounds import description, evidence, fixed, pac_bayes
from nib_tfp.bounds.fixed import Claim, ModelCertificate
from nib_tfp.coding.code import Code
from nib_tfp.graph import tasks
from nib_tfp.layers.noisy import noisy_weights
from nib_tfp.tables import columns


def certify(
    model: keras.Model | Code,
    x: Any,
    y: Any = None,
    *,
    held_out: bool = False,
    delta: float | None = None,
    attempts: int | None = None,
    by_class: bool = False,
    tolerance: float | None = None,
    outputs: str | None = None,
    independent: bool = False,
    delta_draws: float = 0.01,
    draws: int | None = None,
    seed: int | None = None,
) -> Any:
    """Returns a proven bound on the error on new data, or refuses where none would be valid.

    With `held_out`, it is a `ModelCertificate` for any model as it answers, from examples that it never saw. For a
    `Code` it is one for `code.model`, from its training data. For a noisy model it is a `Certificate` from its
    training data, which covers only fresh draws of the weights.

    Args:
        x, y: Independent examples, in any form that `fit` takes but a generator. Rows of weight 0 are left out, and
            all others count once.
        delta: The chance that the examples mislead. By default 0.05, or 0.025 for fresh draws.
        attempts: The bound stays valid if you pick the best of this many. By default 1, or 100 for fresh draws.
        by_class: Adds a bound for each class, as `.by_class`.
        tolerance: For a regression, an error is a miss by more than this.
        outputs: As in `predict`.
        independent: Declares that equal rows are chance and not copies, as in a table with few possible rows.
        delta_draws, draws, seed: For fresh draws: the chance that they mislead; how many to measure, by default
            150,000 for dense networks and else 10,000; and a seed. They follow the weights too, so that no other
            model meets the same.

    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(500, 1))
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid", kernel_initializer="ones")])
    >>> round(certify(model, x, x > 0, held_out=True).error_bound, 4)
    0.006
    """
    if not isinstance(model, keras.Model | Code):
        raise ValueError(f"`model` must be a Keras 3 model, or a code from `compress`. Received: {model!r}")
    if tasks.is_task(task := model):
        seen.pass_on(task, model := tasks.unfolded(task))
    data = Examples(columns.for_model(model, x), y)
    if held_out or isinstance(model, Code):
        stated = outputs or (model.outputs if isinstance(model, Code) else None)
        terms = (fixed.DELTA if delta is None else delta, 1 if attempts is None else attempts)
        claim = Claim(*terms, tolerance, by_class, stated, independent)
        if held_out:
            return fixed.held_out(model.model if isinstance(model, Code) else model, data, claim)
        return for_code(model, data, claim)
    if by_class or tolerance is not None or not noisy_weights(model):
        raise ValueError(
            f"Model '{model.name}' has no noise, or you ask for what only a fixed model has. Pass examples that it "
            "never saw with held_out=True, or a code from `compress`."
        )
    terms = (0.025 if delta is None else delta, 100 if attempts is None else attempts)
    settings = pac_bayes.Settings(terms[0], delta_draws, draws, terms[1], seed, outputs, independent)
    return pac_bayes.for_draws(model, data, settings)


def for_code(code: Code, data: Examples, claim: Claim) -> ModelCertificate:
    """Returns the bound on a code's model, from examples that it may have trained on in any way."""
    model, bits = description.decoded(code, evidence.first_inputs(data))
    certificate = fixed.issue(model, data, claim, bits)
    return dataclasses.replace(certificate, assumes_base=code.base is not None)
