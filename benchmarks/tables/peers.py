"""The peers at their defaults. Each takes a DataFrame with gaps and categories."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing

NAMES = ("CatBoost", "gradient boosting", "random forest", "linear")


def build(name: str, x: pd.DataFrame, is_classes: bool) -> Any:
    words = list(x.select_dtypes(exclude="number"))
    if name == "CatBoost":
        import catboost

        kind = catboost.CatBoostClassifier if is_classes else catboost.CatBoostRegressor
        filled = preprocessing.FunctionTransformer(lambda rows: rows.fillna(dict.fromkeys(words, "")))
        return pipeline.make_pipeline(filled, kind(cat_features=words, verbose=0, allow_writing_files=False))
    if name == "gradient boosting":
        kind = ensemble.HistGradientBoostingClassifier if is_classes else ensemble.HistGradientBoostingRegressor
        typed = preprocessing.FunctionTransformer(lambda rows: rows.astype(dict.fromkeys(words, "category")))
        return pipeline.make_pipeline(typed, kind(random_state=0))
    numbers = pipeline.make_pipeline(impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    prepared = compose.make_column_transformer((one_hot, words), remainder=numbers)
    if name == "random forest":
        kind = ensemble.RandomForestClassifier if is_classes else ensemble.RandomForestRegressor
        return pipeline.make_pipeline(prepared, kind(random_state=0))
    logistic = linear_model.LogisticRegressionCV(scoring="neg_log_loss", max_iter=300)
    return pipeline.make_pipeline(prepared, logistic if is_classes else linear_model.RidgeCV(np.logspace(-3, 4, 15)))
