"""The scikit-learn models of ``explain``: linear models and decision trees, on the same folds as the networks."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import Tensor

from affectnet.data.feature_store import FeatureStore
from affectnet.data.ridge import solve_ridge
from affectnet.data.spec import ModelSpec
from affectnet.data.targets import Target
from affectnet.evaluation.run_tables import ModelTables, tabulate_outputs
from affectnet.features.outliers import shrink_outliers
from affectnet.models.metrics import Scorer
from affectnet.models.objective import RowOutputs

# The rules of deeper trees are too long to read.
TREE_DEPTHS = range(1, 7)
MIN_SAMPLES_PER_LEAF = 5
# This penalty has no effect on least squares, except that it splits a weight evenly between identical columns.
MIN_PENALTY_PER_ROW = 1e-10

# The names of a feature and of one of its columns.
type ColumnName = tuple[str, str]
type DecisionTree = DecisionTreeClassifier | DecisionTreeRegressor


class _ClippedRidge(RegressorMixin, BaseEstimator):
    """Ridge regression on centred inputs, with the solver of ``LinearProbe``, clipped to the training range."""

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def fit(self, inputs: np.ndarray, targets: np.ndarray) -> Self:
        row_count, width = inputs.shape
        self.intercept_ = targets.mean()
        self.range_ = targets.min(), targets.max()
        batch = torch.tensor(inputs).double(), torch.tensor(targets - self.intercept_).double()[:, None]
        penalties = torch.full([1, 1], max(self.penalty, MIN_PENALTY_PER_ROW * row_count), dtype=torch.float64)
        self.coef_ = solve_ridge(lambda: [batch], row_count, [width], [(0,)], penalties).flatten().numpy()
        return self

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return np.clip(inputs @ self.coef_ + self.intercept_, *self.range_)


def fit_model_spec(
    method: str, feature_store: FeatureStore, feature_matrix: np.ndarray, spec: ModelSpec, scorer: Scorer, ridge: float
) -> tuple[ModelTables, list[dict[str, Any]]]:
    """Fit and evaluate an interpretable model on each fold seed.

    Args:
        method: ``linear`` or ``tree``.
        feature_store: The folds and the training statistics.
        feature_matrix: The unscaled values of all features, [rows, columns].
        spec: The target and the input features.
        scorer: The metrics. Its ranking metric selects the depth of a tree.
        ridge: The L2 penalty of a linear model.

    Returns:
        The results and predictions, and the rows of coefficients.csv or rules.csv.
    """
    ensemble_spec, target = feature_store.spec, scorer.target
    column_indices = ensemble_spec.get_column_indices(spec)
    all_names = [(feature.name, name) for feature in ensemble_spec.features for name in feature.columns * feature.depth]
    column_names = [all_names[index] for index in column_indices]
    raw_inputs = torch.from_numpy(feature_matrix[:, column_indices])
    targets = feature_store.validated_corpus.corpus.values[spec.target]
    rows_by_split = {split: feature_store.get_row_indices(spec.target, split) for split in ("train", "val", "test")}
    statistics = feature_store.get_training_statistics(spec.target)

    outputs_by_split: dict[str, list[RowOutputs]] = {"val": [], "test": []}
    parameter_rows = []
    for index, fold_seed in enumerate(ensemble_spec.fold_seeds):
        train_rows, val_rows = rows_by_split["train"][index], rows_by_split["val"][index]
        train_mean = statistics.mean[index, column_indices]
        if method == "linear":
            outlier_limit = statistics.outlier_limit[index, column_indices]
            inputs = _impute(shrink_outliers(raw_inputs, train_mean, outlier_limit), train_mean)
            estimator = _create_linear_model(target, ridge).fit(inputs[train_rows], targets[train_rows])
            parameters = _iter_coefficients(estimator, column_names, target)
        else:
            # Outliers are not shrunk: a tree depends only on ranks, and its thresholds must apply to the raw values.
            inputs = _impute(raw_inputs, train_mean)
            estimator = _fit_tree(inputs, targets, train_rows, val_rows, scorer, fold_seed.seed)
            parameters = _iter_rules(estimator, column_names, target)

        for split, outputs in outputs_by_split.items():
            rows = rows_by_split[split][index]
            outputs.append(RowOutputs(rows, _compute_outputs(estimator, inputs[rows], target)[None]))
        keys = {
            "target": spec.target,
            "features": "+".join(spec.features),
            "fold": fold_seed.fold,
            "repeat": fold_seed.repeat,
        }
        parameter_rows += [keys | row for row in parameters]
    (tables,) = tabulate_outputs(feature_store, (spec,), scorer, outputs_by_split)
    return tables, parameter_rows


def _impute(inputs: Tensor, mean: Tensor) -> np.ndarray:
    return torch.where(inputs.isnan(), mean, inputs).numpy()


def _create_linear_model(target: Target, ridge: float) -> Pipeline:
    estimator = LogisticRegression(alpha=ridge or 1, max_iter=2000) if target.classes else _ClippedRidge(ridge)
    return make_pipeline(StandardScaler(), estimator)


def _fit_tree(
    inputs: np.ndarray, targets: np.ndarray, train_rows: np.ndarray, val_rows: np.ndarray, scorer: Scorer, seed: int
) -> DecisionTree:
    """Fit a tree of each depth in ``TREE_DEPTHS``, and return the shallowest with the best validation score."""

    def compute_selection_score(tree: DecisionTree) -> float:
        predictions = scorer.target.to_predictions(_compute_outputs(tree, inputs[val_rows], scorer.target))
        return scorer.get_sign(scorer.ranking_metric) * scorer.compute_metric(predictions, targets[val_rows])

    tree_class = DecisionTreeClassifier if scorer.target.classes else DecisionTreeRegressor
    trees = [
        tree_class(max_depth=depth, min_samples_leaf=MIN_SAMPLES_PER_LEAF, random_state=seed) for depth in TREE_DEPTHS
    ]
    for tree in trees:
        tree.fit(inputs[train_rows], targets[train_rows])
    return max(trees, key=compute_selection_score)


def _compute_outputs(estimator: Pipeline | DecisionTree, inputs: np.ndarray, target: Target) -> Tensor:
    """Return ratings [rows, 1] or log-probabilities [rows, classes]."""
    if not is_classifier(estimator):
        return torch.tensor(estimator.predict(inputs), dtype=torch.float32)[:, None]
    # The training rows of a fold may lack some classes.
    probabilities = np.zeros((len(inputs), target.output_count), np.float32)
    probabilities[:, estimator.classes_.astype(int)] = estimator.predict_proba(inputs)
    return torch.from_numpy(probabilities).log()


def _iter_coefficients(
    pipeline: Pipeline, column_names: Sequence[ColumnName], target: Target
) -> Iterator[dict[str, Any]]:
    """Yield the intercept and the coefficients of each output, per raw unit and per standard deviation."""
    scaler, estimator = pipeline[0], pipeline[1]
    weights, intercepts = np.atleast_2d(estimator.coef_), np.atleast_1d(estimator.intercept_)
    # With two classes, scikit-learn has coefficients only for the second.
    labels = target.decode_predictions(estimator.classes_)[-len(weights) :] if target.classes else [""]
    for label, standardized_weights, intercept in zip(labels, weights, intercepts, strict=True):
        raw_weights = standardized_weights / scaler.scale_
        raw_intercept = intercept - raw_weights @ scaler.mean_
        yield {"label": label, "feature": "", "column": "(intercept)", "per_unit": raw_intercept}
        for (feature, column), per_sd, per_unit in zip(column_names, standardized_weights, raw_weights, strict=True):
            yield {"label": label, "feature": feature, "column": column, "per_unit": per_unit, "per_sd": per_sd}


def _iter_rules(
    estimator: DecisionTree, column_names: Sequence[ColumnName], target: Target
) -> Iterator[dict[str, Any]]:
    """Yield the conditions, the prediction and the number of training rows of each leaf, from left to right."""
    tree = estimator.tree_
    pending_nodes: list[tuple[int, list[str]]] = [(0, [])]
    while pending_nodes:
        node, conditions = pending_nodes.pop()
        is_leaf = tree.children_left[node] < 0
        if is_leaf:
            value = tree.value[node, 0]
            prediction = target.classes[int(estimator.classes_[value.argmax()])] if target.classes else value[0]
            rule = " and ".join(conditions) or "always"
            yield {"rule": rule, "prediction": prediction, "training_rows": tree.n_node_samples[node]}
            continue
        column = ".".join(column_names[tree.feature[node]])
        for child, operator in ((tree.children_right[node], ">"), (tree.children_left[node], "<=")):
            pending_nodes.append((child, [*conditions, f"{column} {operator} {tree.threshold[node]:.6g}"]))
