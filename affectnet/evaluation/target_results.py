"""Access to one target's stored results and predictions, and model selection by validation score."""

import copy
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from affectnet.data.labels.raters import group_by_rater
from affectnet.data.targets import make_target
from affectnet.evaluation.clusters import (
    CLUSTER,
    CROSSED_CLUSTER,
    assign_clusters,
    find_strata,
    format_strata,
    get_cluster_units,
    get_clusters,
)
from affectnet.evaluation.jackknife import CustomMetricJackknife, Jackknife, create_jackknife
from affectnet.evaluation.resampling import MIN_CLUSTERS, ResamplingPlan
from affectnet.io.manifest import CORPUS
from affectnet.models.metrics import Scorer
from affectnet.runs.directory import RunDirectory
from affectnet.runs.scopes import (
    ALL_FOLDS,
    ALL_SUBSETS,
    ANONYMOUS_RATING_PREFIX,
    HELD_OUT,
    OTHER_CORPORA,
    PROBABILITY_PREFIX,
    RATER_PREFIX,
    SCOPE_COLUMNS,
    SETTING,
    TRAINED_ON,
    Scope,
    get_unique_ids,
    select_overall_scope,
    select_rows,
)
from affectnet.runs.study import Study, Subset, replace_features

# The stored columns that identify a model, in the order of ModelKey's fields.
MODEL_COLUMNS = ("features", "layer", SETTING)
# The id without a corpus prefix.
MANIFEST_ID = "manifest_id"


class ModelKey(NamedTuple):
    """The identity of a model within one target of a run. Only a sweep's models have a ``setting``."""

    features: str
    layer: str
    setting: str = ""

    @property
    def subset(self) -> tuple[str, ...]:
        """The names of the model's features."""
        return tuple(self.features.split("+"))

    def to_columns(self, prefix: str = "") -> dict[str, str]:
        """Return the fields under their stored column names, each preceded by ``prefix``."""
        return {prefix + column: value for column, value in zip(MODEL_COLUMNS, self, strict=True)}


class TargetResults:
    """One target of a finished run, restricted to one scope. Class labels are represented by their indices.

    The initial scope is the overall one or, for ``transfer``, the first cell of the matrix.

    Args:
        directory: The run directory.
        results: The contents of results.csv.
        name: The target name.
        scorer: The scorer of the run, with its custom metrics. The default computes only built-in metrics.

    Attributes:
        scopes: All scopes that have test results.
        scope: The current scope.
        rows: The scope's test rows with their clusters, indexed by unique id.
        results: The scope's test results, and the validation results of the same folds.
        metric: The metric that ranks the models.
        settings: The contents of a sweep's settings.csv, and otherwise empty.
        annotation_columns: The manifest columns of all of the run's targets, raters and vote counts.
    """

    def __init__(self, directory: RunDirectory, results: pd.DataFrame, name: str, scorer: Scorer | None = None) -> None:
        config, provenance = directory.read_config(), directory.read_provenance()
        self.name = name
        self.path: Path = directory.path
        self.command: str = provenance["command"]
        self.classes: list[str] = provenance["classes"].get(name, [])
        self.split_fingerprint: str = provenance["split_fingerprint"]
        self.text_columns: list[str] = provenance["texts"]
        self.transcribed_features: list[str] = provenance["transcribed"]
        self.annotation_columns = [*results["target"].unique(), *_list_rater_columns(config["data"])]
        self.study = Study(**config["study"])
        self.settings = directory.read_table(directory.settings_path)
        self.scorer = scorer or Scorer(make_target(name, self.classes), config["model"])
        self.metric = self.scorer.ranking_metric

        self._directory = directory
        self._all_results = directory.migrate_results(results[results["target"] == name])
        if SETTING not in results:
            self._all_results = self._all_results.assign(**{SETTING: ""})
        self._has_corpora = CORPUS in results
        test_rows = directory.read_test_rows(name)
        self._all_rows = assign_clusters(
            _index_by_id(test_rows.assign(**{MANIFEST_ID: test_rows["id"]}), self._has_corpora)
        )
        # Each file is read on first use, once for all scopes.
        self._read_details = cache(partial(_read_details, directory.test_details_path, self._has_corpora))
        self._index_row_groups = cache(partial(_index_row_groups, directory.predictions_path))
        self.scopes = self._list_scopes()
        self._set_scope(self.scopes[0])

    def select_scope(self, scope: Scope) -> Self:
        """Return a view of the same target in ``scope``."""
        view = copy.copy(self)
        view._set_scope(scope)
        return view

    def include_unlabelled_rows(self) -> Self:
        """Return a view that adds the annotated test rows without a target value. Omitting ties inflates agreement."""
        path = self._directory.unlabelled_rows_path
        unlabelled_rows = pd.read_parquet(path, filters=[("target", "==", self.name)]) if path.exists() else None
        if unlabelled_rows is None or unlabelled_rows.empty:
            return self
        view = copy.copy(self)
        view._all_rows = assign_clusters(pd.concat([self._all_rows, _index_by_id(unlabelled_rows, self._has_corpora)]))
        view._set_scope(self.scope)
        return view

    @property
    def is_transfer(self) -> bool:
        return TRAINED_ON in self.scope

    @property
    def training_set(self) -> Scope:
        """For ``transfer``, the values of ``trained_on`` and ``held_out`` that identify the scope's models."""
        if not self.is_transfer:
            return {}
        trained_on = self.scope[TRAINED_ON]
        return {TRAINED_ON: trained_on, HELD_OUT: self.scope[CORPUS] if trained_on == OTHER_CORPORA else ""}

    @property
    def is_headline(self) -> bool:
        """Whether the scope is the overall one or, for ``transfer``, a corpus under leave-one-corpus-out training."""
        if not self.is_transfer:
            return set(self.scope.values()) <= {ALL_SUBSETS}
        corpus, trained_on = self.scope[CORPUS], self.scope[TRAINED_ON]
        other_training_sets = {scope[TRAINED_ON] for scope in self.scopes if scope[CORPUS] == corpus} - {corpus}
        # With only one other corpus to train on, the matrix has no row "others".
        return trained_on == OTHER_CORPORA or other_training_sets == {trained_on}

    @property
    def is_cross_validated(self) -> bool:
        """Whether the folds have separate test rows."""
        return self.rows["fold"].nunique() > 1

    @property
    def is_leave_one_speaker_out(self) -> bool:
        """Whether the test rows of each fold belong to one speaker."""
        speakers = self.rows["speaker"]
        has_speakers = speakers.nunique() > 1 and (speakers != "").all()
        return bool(has_speakers and (speakers.groupby(self.rows["fold"]).nunique() == 1).all())

    @cached_property
    def models(self) -> list[ModelKey]:
        return [ModelKey(*values) for values in self.results[list(MODEL_COLUMNS)].drop_duplicates().to_numpy()]

    @cached_property
    def feature_names(self) -> list[str]:
        """The features of all models, in the order of their first occurrence."""
        return list(dict.fromkeys(name for model in self.models for name in model.subset))

    @property
    def target_values(self) -> np.ndarray:
        """The ratings or class indices, [rows]."""
        return self.rows["truth"].to_numpy()

    @property
    def details(self) -> pd.DataFrame:
        """The manifest columns and derived texts of ``rows``, as strings."""
        return self._read_details().loc[self.rows.index]

    @property
    def variant_features(self) -> dict[str, Subset]:
        """The features of each variant. Empty unless the run's models differ only in their features."""
        if self.command not in {"ablate", "explain", "transfer"}:
            return {}
        features = self.study.select_base_features(self.feature_names)
        if self.command != "ablate" and len(features) < 2:
            return {}
        return {
            variant: replace_features(features, replacements)
            for variant, replacements in self.study.get_variant_replacements().items()
        }

    @property
    def has_annotations(self) -> bool:
        """Whether the test rows, including those without a target value, have columns of individual annotations."""
        columns = self.include_unlabelled_rows().rows.columns
        return any(name.startswith((RATER_PREFIX, ANONYMOUS_RATING_PREFIX)) for name in columns)

    @cached_property
    def raters(self) -> dict[str, np.ndarray]:
        """Each named rater's annotations [rows, labels], with NaN for none. A rating has one column."""
        columns = self.rows.filter(regex=f"^{RATER_PREFIX}").dropna(axis=1, how="all")
        return group_by_rater(
            {str(name).removeprefix(RATER_PREFIX): values.to_numpy() for name, values in columns.items()}
        )

    @property
    def annotations(self) -> list[np.ndarray]:
        """The annotations of ``raters``, followed by each row's first, second and further anonymous annotations."""
        columns = self.rows.filter(regex=f"^{ANONYMOUS_RATING_PREFIX}")
        anonymous = group_by_rater({str(name): values.to_numpy(float) for name, values in columns.items()})
        return [*self.raters.values(), *anonymous.values()]

    @cached_property
    def clusters(self) -> np.ndarray:
        """The cluster labels, [rows], or [rows, 2] for crossed speakers and dialogues."""
        return get_clusters(self.rows)

    @property
    def cluster_unit(self) -> str:
        """The plural noun for the clusters, such as "speakers and dialogues"."""
        return " and ".join(get_cluster_units(self.rows))

    @property
    def strata_description(self) -> str:
        """The corpora or test sets whose scores are averaged, such as "3 corpora", or "" for a single stratum."""
        return format_strata(self.rows)

    @cached_property
    def no_interval_reason(self) -> str:
        """The reason why the scores have no confidence interval, or "" if they have one."""
        strata, description = find_strata(self.rows), self.strata_description
        if all(np.ptp(self.target_values[stratum.rows]) == 0 for stratum in strata):
            subject = f"within each of the {description}, every test row" if description else "every test row"
            return f"There is no 95% CI, and the scores say little: {subject} has the same {self.name}."
        cluster_counts = self.rows[[CLUSTER, CROSSED_CLUSTER]].nunique()
        for unit, cluster_count in zip(get_cluster_units(self.rows), cluster_counts, strict=False):
            if cluster_count < MIN_CLUSTERS:
                return f"There is no 95% CI: that takes {MIN_CLUSTERS} test {unit}, and this run has {cluster_count}."
        if len(strata) > 1 and not ResamplingPlan(self.clusters, strata).has_intervals:
            required_count = len(strata) + MIN_CLUSTERS - 1
            return f"There is no 95% CI: a mean over {description} takes {required_count} test {self.cluster_unit}."
        return ""

    @cached_property
    def jackknives(self) -> dict[str, Jackknife]:
        """The jackknife of each computable metric. The built-in metrics share one, and so do the custom metrics."""
        return self.create_jackknives(self.rows, None if self.no_interval_reason else self.clusters)

    def create_jackknives(self, rows: pd.DataFrame, clusters: np.ndarray | None = None) -> dict[str, Jackknife]:
        """Create each metric's jackknife over a subset of ``self.rows``. Without ``clusters``, it has no intervals."""
        scorer, strata = self.scorer, find_strata(rows)
        if clusters is None:
            clusters = np.zeros(len(rows))
        built_in = create_jackknife(scorer.target, clusters, self.is_cross_validated, strata)
        jackknives = dict.fromkeys(scorer.target.metric_names, built_in)
        if scorer.custom_metrics:
            custom = CustomMetricJackknife(clusters, scorer, self.is_cross_validated, strata)
            jackknives |= dict.fromkeys(scorer.custom_metrics, custom)
        return jackknives

    def get_fold_scores(self, split: str, metric: str | None = None) -> pd.DataFrame:
        """Return the scores on ``split`` as [models, folds], without fold ``all``. The default metric is ``metric``."""
        rows = select_rows(self.results, {"split": split, "metric": metric or self.metric})
        table = rows.pivot(index=list(MODEL_COLUMNS), columns="fold", values="value")
        return table.reindex(pd.MultiIndex.from_tuples(self.models)).drop(columns=ALL_FOLDS, errors="ignore")

    def rank_models(self, models: Collection[ModelKey], fold: str | None = None) -> list[ModelKey]:
        """Sort ``models`` from best to worst, by their validation score in ``fold`` or else by its mean over folds."""
        if len(models) == 1:
            return list(models)
        table = self._validation_scores.loc[list(models)]
        scores = table.mean(axis=1) if fold is None else table[fold]
        ranked = scores.sort_values(ascending=self.scorer.get_sign(self.metric) < 0, kind="stable")
        return [ModelKey(*key) for key in ranked.index]

    def select_fold_models(self, models: Collection[ModelKey]) -> dict[str, ModelKey]:
        """Select one of ``models`` for each fold, without using that fold's test rows.

        Under cross-validation, one fold's validation rows are another's test rows, so each fold selects separately.
        With a fixed test set, all folds take the best model on average. ``transfer`` takes the model with the most
        features.
        """
        if self.is_transfer:
            models = [max((model for model in self.models if model in models), key=lambda model: len(model.subset))]
        folds = [fold for fold in self.results["fold"].unique() if fold != ALL_FOLDS]
        return {fold: self.rank_models(models, fold if self.is_cross_validated else None)[0] for fold in folds}

    def iter_test_predictions(
        self, models: Collection[ModelKey] | None = None
    ) -> Iterator[tuple[ModelKey, dict[str, np.ndarray]]]:
        """Yield each of ``models`` (by default all) with each fold's predictions [rows], NaN outside the fold.

        Only one model's Parquet row groups are in memory at a time.
        """
        file = pq.ParquetFile(self._directory.predictions_path)
        ids = pa.array(self.rows.index.to_numpy(object), pa.string())
        columns = ["id", "fold", "split", "prediction", *([CORPUS] if self._has_corpora else [])]
        required_keys = {"target": self.name} | self.training_set
        for keys, row_groups in self._index_row_groups():
            model = ModelKey(*(keys.get(column, "") for column in MODEL_COLUMNS))
            if keys.items() >= required_keys.items() and (models is None or model in models):
                table = file.read_row_groups(row_groups, columns).filter(pc.field("split") == "test")
                yield model, self._align_predictions(table, ids)

    def read_selected_predictions(self, fold_models: Mapping[str, ModelKey]) -> np.ndarray:
        """Return the test predictions [rows] of the models that ``select_fold_models`` returned."""
        predictions = dict(self.iter_test_predictions(set(fold_models.values())))
        if len(predictions) == 1:
            return next(iter(predictions.values()))[ALL_FOLDS]
        return np.nansum([predictions[model][fold] for fold, model in fold_models.items()], axis=0)

    def read_probabilities(self, fold_models: Mapping[str, ModelKey]) -> pd.DataFrame:
        """Return the class probabilities [rows, classes] of the models that ``select_fold_models`` returned."""
        if len(set(fold_models.values())) == 1:
            fold_models = {ALL_FOLDS: next(iter(fold_models.values()))}
        filters = []
        for fold, model in fold_models.items():
            keys = {"target": self.name, "split": "test", "fold": fold, **self.training_set, **model.to_columns()}
            if not model.setting:  # Only a sweep has this column.
                del keys[SETTING]
            filters.append([(column, "==", value) for column, value in keys.items()])
        table = _index_by_id(pd.read_parquet(self._directory.predictions_path, filters=filters), self._has_corpora)
        return table.loc[self.rows.index, [PROBABILITY_PREFIX + label for label in self.classes]]

    def iter_degraded_predictions(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each condition of ``test --degrade`` with its predictions [rows] of fold ``all``."""
        path = self._directory.degraded_predictions_path
        if not path.exists():
            return
        table = pd.read_parquet(path, filters=[("target", "==", self.name), ("fold", "==", ALL_FOLDS)])
        for condition, predictions in _index_by_id(table, self._has_corpora).groupby("condition", sort=False)[
            "prediction"
        ]:
            values = predictions.map(self.classes.index) if self.classes else predictions
            yield str(condition), values[self.rows.index].to_numpy(float)

    @cached_property
    def _validation_scores(self) -> pd.DataFrame:
        return self.get_fold_scores("val")

    def _list_scopes(self) -> list[Scope]:
        """Return the scopes in the order of their training sets, and then in the manifest's order of corpora."""
        keys = self._all_results[self._all_results["split"] == "test"].filter(SCOPE_COLUMNS).drop_duplicates()
        scopes = keys.to_dict("records") if keys.shape[1] else [{}]
        training_order = [scope.get(TRAINED_ON) for scope in scopes]
        corpus_order = [ALL_SUBSETS, *pd.unique(self._all_rows.get(CORPUS, pd.Series()))]

        def get_sort_key(scope: Scope) -> tuple[int, int]:
            return training_order.index(scope.get(TRAINED_ON)), corpus_order.index(scope.get(CORPUS, ALL_SUBSETS))

        return sorted(scopes, key=get_sort_key)

    def _set_scope(self, scope: Scope) -> None:
        """Restrict ``rows`` and ``results`` to ``scope``, and invalidate the cached properties."""
        for name, attribute in vars(TargetResults).items():
            if isinstance(attribute, cached_property):
                vars(self).pop(name, None)
        self.scope = scope
        self.rows = select_rows(self._all_rows, {key: value for key, value in scope.items() if value != ALL_SUBSETS})
        results = select_rows(self._all_results, self.training_set)
        test_results = select_rows(results, scope | {"split": "test"})
        # Model selection uses all validation rows of the folds that test the scope, whichever corpus they are from.
        validation_results = select_overall_scope(results[results["split"] == "val"])
        validation_results = validation_results[validation_results["fold"].isin(test_results["fold"])]
        self.results = pd.concat([validation_results, test_results]).sort_index()

    def _align_predictions(self, table: pa.Table, ids: pa.Array) -> dict[str, np.ndarray]:
        """Scatter one model's rows of predictions.parquet into an array for each fold, in the order of ``ids``."""
        table_ids = pc.binary_join_element_wise(table[CORPUS], table["id"], "/") if self._has_corpora else table["id"]
        table = table.append_column("row_index", pc.index_in(table_ids, ids)).filter(pc.field("row_index").is_valid())
        values = pc.index_in(table["prediction"], pa.array(self.classes)) if self.classes else table["prediction"]
        folds = table["fold"].combine_chunks().dictionary_encode()
        matrix = np.full((len(folds.dictionary), len(ids)), np.nan)
        matrix[folds.indices.to_numpy(), table["row_index"].to_numpy()] = values.cast("float64").to_numpy()
        return dict(zip(folds.dictionary.to_pylist(), matrix, strict=True))


def _index_by_id(table: pd.DataFrame, has_corpora: bool) -> pd.DataFrame:
    return table.assign(id=get_unique_ids(table, has_corpora)).set_index("id")


def _read_details(path: Path, has_corpora: bool) -> pd.DataFrame:
    return _index_by_id(pd.read_parquet(path), has_corpora)


def _index_row_groups(predictions_path: Path) -> list[tuple[dict[str, str], list[int]]]:
    """Return the key columns of each model in predictions.parquet, with the indices of its row groups."""
    file = pq.ParquetFile(predictions_path)
    columns = [name for name in ("target", *MODEL_COLUMNS, TRAINED_ON, HELD_OUT) if name in file.schema_arrow.names]

    def read_keys(row_group: int) -> dict[str, str]:
        table = file.read_row_group(row_group, columns)
        return {column: table[column][0].as_py() for column in columns}

    return [(keys, list(row_groups)) for keys, row_groups in groupby(range(file.num_row_groups), read_keys)]


def _list_rater_columns(data_config: Mapping[str, Any]) -> list[str]:
    """Return the columns in ``raters`` and ``votes`` of the config's data section and of its manifest entries."""
    manifests = data_config["manifest"]
    entries = manifests.values() if isinstance(manifests, dict) else ()
    columns: list[str] = []
    for section in (data_config, *(entry for entry in entries if isinstance(entry, dict))):
        for rater_columns in (section.get("raters") or {}).values():
            columns += rater_columns
        for columns_by_label in (section.get("votes") or {}).values():
            columns += columns_by_label.values()
    return columns
