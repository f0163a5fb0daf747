"""Scores the estimators and four peers, all at their defaults, by three-fold cross-validation on twelve tables."""

import argparse
import functools
import time
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from benchmarks import common
from benchmarks.tables import peers, tasks
from train.run import command

_FOLDS = 3


def score(table: str, method: str) -> dict[str, float]:
    """Returns the NLL or RMSE of all rows when they are left out, the seconds of a fit, and our coverage."""
    import nib_tfp

    (x, y), is_classes = tasks.load(table), tasks.TABLES[table].is_classes
    losses, hits, seconds = np.zeros(len(y)), np.zeros(len(y)), 0.0
    for fold in range(_FOLDS):
        test, ours = np.arange(len(y)) % _FOLDS == fold, nib_tfp.NIBClassifier if is_classes else nib_tfp.NIBRegressor
        model: Any = ours() if method == "nib_tfp" else peers.build(method, x, is_classes)
        start = time.perf_counter()
        model.fit(x[~test], y[~test])
        seconds += (time.perf_counter() - start) / _FOLDS
        if is_classes:
            losses[test] = metrics.log_loss(y[test], model.predict_proba(x[test]))
        else:
            losses[test] = metrics.mean_squared_error(y[test], model.predict(x[test]))
        if method == "nib_tfp" and is_classes:
            hits[test] = model.predict_sets(x[test])[np.arange(test.sum()), y[test]]
        elif method == "nib_tfp":
            lower, upper = model.predict_interval(x[test])
            hits[test] = (lower <= y[test]) & (y[test] <= upper)
    found = {"loss": losses.mean() if is_classes else np.sqrt(losses.mean()), "seconds": seconds}
    return found | ({"coverage": hits.mean()} if method == "nib_tfp" else {})


def measure(options: argparse.Namespace) -> None:
    from train.run.results import Results

    results, methods, rows, losses = Results(options.results / "tables.json"), ["nib_tfp", *peers.NAMES], [], {}
    for table in options.only:
        runs = [results.get({"table": table, "method": m}, functools.partial(score, table, m)) for m in methods]
        losses[table] = own, *others = [run["loss"] for run in runs]
        behind = f"{own / min(others) - 1:+.1%}"
        rows.append([table, *(f"{loss:.4g}" for loss in losses[table]), behind, f"{runs[0]['coverage']:.1%}"])
    ranks = pd.DataFrame(losses).rank()
    for name, tables in (("all", tasks.TABLES), ("kept aside", tasks.KEPT_ASIDE)):
        rows.append([f"Mean rank, {name}", *(f"{r:.2f}" for r in ranks.filter(list(tables)).mean(axis=1)), "", ""])
    common.print_table(["Table", *methods, "Against the best peer", "90% cover"], rows)


if __name__ == "__main__":
    command.execute(common.parser(__doc__, tasks.TABLES), measure, None)
