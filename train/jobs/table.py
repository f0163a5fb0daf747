"""The estimators' networks on a table's file."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from models.mlp import build_mlp
from nib_tfp.coding.code import Code
from nib_tfp.convert.noisy_models import NoisyFunctional
from nib_tfp.convert.stripping import for_export
from nib_tfp.folds import training
from nib_tfp.folds.members import Targets
from nib_tfp.folds.training import Folds
from nib_tfp.graph import edges
from nib_tfp.loop import Schedule
from nib_tfp.tables import encoding, problem
from nib_tfp.tables.columns import Columns, to_inputs
from nib_tfp.tables.decisions import Rule, rare_class
from train.data.dataset import Data, Split
from train.data.tables import load_table
from train.jobs import rare
from train.jobs.folded import FoldedJob
from train.jobs.job import Outcome, shipment_of
from train.jobs.noisy import with_prior, with_schedule
from train.jobs.settings import TableSettings, reading
from train.jobs.supervised import run_model

#: One network alone is wider, and trains for longer.
_WIDTH, _SCHEDULE = 128, Schedule(3000, 64, 2e-3)


class TableJob(FoldedJob):
    """The networks train on compact rows. The export puts a look-up of the columns before them."""

    command = "table"
    settings: TableSettings

    def __init__(self, settings: TableSettings, data: Data | None = None, is_folded: bool = True) -> None:
        self.data = data or load_table(settings.data, **reading(settings))
        self.draws, self.is_folded = settings.draws, is_folded and not settings.size
        usual = training.schedule(len(self.pool), batch_size=settings.batch_size) if self.is_folded else _SCHEDULE
        width = settings.width or (problem.WIDTH if self.is_folded else _WIDTH)
        self.settings = dataclasses.replace(with_schedule(with_prior(settings, "capped"), usual), width=width)
        self.columns = problem.describe((self.pool if self.is_folded else self.data.train).x)
        self.targets = Targets.of(np.asarray(self.data.train.y), len(self.data.classes or ()))
        self.loss, self.widths = self.targets.loss, [width] * settings.hidden_layers

    def default_name(self) -> str:
        return super().default_name().replace("table", Path(self.data.name).stem, 1)

    def inputs(self, split: Split) -> Any:
        return to_inputs(split.x, self.columns)

    def about_inputs(self) -> dict[str, Any]:
        return about(self.columns)

    def arrays(self, split: Split) -> tuple[np.ndarray, np.ndarray | None]:
        return encoding.compact(self.inputs(split), self.columns), self.targets.for_network(np.asarray(split.y))

    def make_folds(self) -> Folds:
        rows, options = self.pool, {"time": self.data.train.x.attrs.get("time"), "seed": self.settings.seed}
        x, y = self.arrays(rows)[0], np.asarray(rows.y)
        return problem.folds_of(self.columns, x, y, self.targets.classes, rows.groups, **options)

    def mlp(self, features: Any, dropout: float) -> keras.Model:
        classes = self.targets.classes
        return build_mlp(features.shape[1:], classes or 1, self.widths, "relu", "softmax" if classes else None, dropout)

    def plain(self, dropout: float = 0.0) -> keras.Model:
        if self.is_folded:
            return self.folds.plain(self.widths)
        outputs = (widen := widening(self.columns, self.data.train)).output
        for layer in self.mlp(outputs, dropout).layers:
            outputs = layer(outputs)
        return keras.Model(widen.input, outputs, name="mlp")

    def deployed(self, model: keras.Model) -> keras.Model:
        has_units = self.is_folded or self.targets.classes
        whole = table_model(self.columns, lambda rows: model(rows) if has_units else self.targets.outputs(model(rows)))
        whole.compile("adam", self.loss, jit_compile=False)
        return whole

    @property
    def rare(self) -> int | None:
        return None if self.targets.shares is None else rare_class(self.targets.shares)

    def rule(self, outputs: np.ndarray, y: np.ndarray) -> Rule:
        return Rule() if self.targets.shares is None else Rule.fit(outputs, y, self.targets.shares)

    def rule_of(self, stock: keras.Model) -> Rule:
        if self.rare is None:
            return Rule()
        if (threshold := rare.threshold_in(stock)) is not None:
            return Rule(self.rare, threshold)
        return self.rule(run_model(stock, self.inputs(self.data.validation)), np.asarray(self.data.validation.y))

    def room(self) -> int | None:
        return self.settings.size and self.settings.size - rare.BYTES * (self.rare is not None)

    def coded_outcome(self, model: keras.Model, code: Code) -> Outcome:
        code = Code(code.data, for_export(self.deployed(code.like), 0))
        if (rule := self.rule_of(code.model)).rare is not None:
            code = rare.with_threshold(code, rule.threshold)
        return dataclasses.replace(self.decoded_outcome(shipment_of(code, for_export(code.model, 0))), code=code)


class DenseTableJob(TableJob):
    """One plain MLP on features that are worked out beforehand, as pruning needs them."""

    def __init__(self, settings: TableSettings, data: Data | None = None) -> None:
        super().__init__(settings, data, is_folded=False)
        self.widen = widening(self.columns, self.data.train)

    def arrays(self, split: Split) -> tuple[np.ndarray, np.ndarray | None]:
        x, y = super().arrays(split)
        return run_model(self.widen, x), y

    def plain(self, dropout: float = 0.0) -> keras.Model:
        return self.mlp(self.widen.output, dropout)

    def deployed(self, model: keras.Model) -> keras.Model:
        return super().deployed(lambda rows: model(self.widen(rows)))


def about(columns: Columns) -> dict[str, Any]:
    """Returns the columns for a card. The model itself has their categories."""
    return {"columns": [{key: value for key, value in column.items() if key != "categories"} for column in columns]}


def widening(columns: Columns, rows: Split) -> keras.Model:
    """Returns a model from compact rows to the few features that one small network takes, fitted on these `rows`."""
    x = encoding.compact(to_inputs(rows.x, columns), columns)
    return encoding.Encoding(columns, x, is_rich=False).model()


def table_model(columns: Columns, network: Any) -> keras.Model:
    """Returns the model from a table's columns to what `network` makes of compact rows."""
    front = encoding.look_up(columns)
    edges.free_input_names(front.input, outputs := network(front.output))
    return NoisyFunctional(front.input, outputs, name="table")
