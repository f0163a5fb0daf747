"""The estimators beside CatBoost, gradient boosting, a random forest and a linear model."""
