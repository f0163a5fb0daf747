"""An MLP on a CSV table."""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from models.mlp import build_mlp
from nib_tfp import batches, moments
from nib_tfp.tables.columns import to_inputs
from train.data.dataset import Data, Split
from train.data.tables import load_table
from train.jobs import preparation
from train.jobs.noisy import with_prior
from train.jobs.settings import TableSettings, reading
from train.jobs.supervised import SupervisedJob


class TableJob(SupervisedJob):
    """The network trains on prepared columns and standardized targets. The export wraps it in both steps."""

    command = "table"
    keep_best = True
    settings: TableSettings

    def __init__(self, settings: TableSettings, data: Data | None = None) -> None:
        self.settings, self.draws = with_prior(settings, "capped"), settings.draws
        self.data = data or load_table(settings.data, **reading(settings))
        self.columns = preparation.describe_columns(self.data.train.x)
        self.preparation = preparation.fit_preparation(self.data.train.x, self.columns)
        self.loss = "sparse_categorical_crossentropy" if self.data.classes else "mean_squared_error"
        self.centre, self.spread = (float(part[0]) for part in moments.standard_units(np.asarray(self.data.train.y)))
        self._prepared: dict[Split, np.ndarray] = {}

    def default_name(self) -> str:
        return super().default_name().replace("table", Path(self.data.name).stem, 1)

    def inputs(self, split: Split) -> Any:
        return to_inputs(split.x, self.columns)

    def about_inputs(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def arrays(self, split: Split) -> tuple[np.ndarray, np.ndarray | None]:
        if split not in self._prepared:
            self._prepared[split] = self.preparation(batches.as_tensors(self.inputs(split))).numpy()
        y = np.asarray(split.y)
        return self._prepared[split], y if self.data.classes else ((y[:, None] - self.centre) / self.spread).astype(
            "float32"
        )

    def plain(self, dropout: float = 0.0) -> keras.Model:
        widths, classes = [self.settings.width] * self.settings.hidden_layers, self.data.classes
        outputs, activation = (len(classes), "softmax") if classes else (1, None)
        return build_mlp(self.preparation.output.shape[1:], outputs, widths, "relu", activation, dropout)

    def deployed(self, model: keras.Model) -> keras.Model:
        outputs = model(self.preparation.output)
        if not self.data.classes:
            units = keras.layers.Normalization(None, self.centre, self.spread**2, invert=True, name="prediction")
            outputs = units(outputs)
        whole = preparation.table_model(self.preparation, outputs)
        whole.compile("adam", self.loss, jit_compile=False)
        return whole
