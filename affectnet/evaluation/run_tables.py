"""Construction of a run's tidy tables: results, predictions, test rows, test details and learned weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from affectnet.data.corpus import find_corpus_column
from affectnet.data.feature_store import FeatureStore
from affectnet.data.labels.raters import ANONYMOUS_RATER_PREFIX
from affectnet.data.spec import ModelGroup
from affectnet.data.splits.groups import Dialogues, GroupHierarchy, group_recordings_without_speaker
from affectnet.data.targets import Target
from affectnet.data.validation import ValidatedCorpus
from affectnet.derive import Transform
from affectnet.errors import InputError, format_list
from affectnet.evaluation.clusters import find_strata
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.io.manifest import CORPUS, DIALOGUE
from affectnet.io.operation import Operation
from affectnet.models.metrics import Scorer
from affectnet.models.module import AffectModule
from affectnet.models.objective import RowOutputs, average_scores
from affectnet.runs.scopes import (
    ALL_FOLDS,
    ALL_SUBSETS,
    ANONYMOUS_RATING_PREFIX,
    DUPLICATE_GROUP,
    HELD_OUT,
    PROBABILITY_PREFIX,
    RATER_PREFIX,
    SCOPE_LEVELS,
    SOURCE_CORPUS,
    TRAINED_ON,
    Scope,
)

WEIGHT_COLUMNS = ["target", "fold", "repeat", "kind", "feature", "layer", "weight"]


@dataclass
class ModelTables:
    """One model's rows of results.csv, and its rows of predictions.parquet in one batch for each split and fold."""

    results: list[dict[str, Any]] = field(default_factory=list)
    prediction_batches: list[pa.Table] = field(default_factory=list)

    @property
    def predictions(self) -> pa.Table:
        return pa.concat_tables(self.prediction_batches)


def tabulate_outputs(
    feature_store: FeatureStore, model_group: ModelGroup, scorer: Scorer, outputs: Mapping[str, list[RowOutputs]]
) -> list[ModelTables]:
    """Score the outputs of a model group, and return the tables of each of its models.

    A fold's prediction for a row is the mean over the fold's seeds. Fold ``all`` is the mean over all members that
    held the row out: the ensemble on a fixed test set, and otherwise the pooled out-of-fold predictions.

    Args:
        feature_store: The data that the models were evaluated on.
        model_group: The models, which share one target.
        scorer: The scorer of that target.
        outputs: For each split, the outputs of each fold and seed.

    Raises:
        InputError: If a prediction is not finite.
    """
    spec, data, target = feature_store.spec, feature_store.validated_corpus, scorer.target
    member_indices_by_fold = defaultdict(list)
    for index, fold_seed in enumerate(spec.fold_seeds):
        member_indices_by_fold[str(fold_seed.fold)].append(index)
    member_indices_by_fold[ALL_FOLDS] = list(range(len(spec.fold_seeds)))
    row_keys = _get_row_keys(data)
    stratum_keys = pd.DataFrame(row_keys | _get_source_corpus_column(data))

    tables = [ModelTables() for _ in model_group]
    for split, split_outputs in outputs.items():
        # Each cell of the transfer matrix is a separate result, so its test rows have no overall scope.
        has_overall_scope = not (model_group[0].trained_on and split == "test")
        for fold, member_indices in member_indices_by_fold.items():
            row_indices, scores = average_scores(target, [split_outputs[index] for index in member_indices])
            scores = scores.float()  # [models, rows, outputs]
            _require_finite_scores(scores, data.corpus.manifest.ids[row_indices])
            targets = torch.from_numpy(data.corpus.values[target.name][row_indices])
            predictions = target.to_predictions(scores)
            fold_keys = stratum_keys.iloc[row_indices]
            scope_metrics = [
                (scope, _compute_stratified_metrics(scorer, predictions[:, rows], targets[rows], fold_keys.iloc[rows]))
                for scope, rows in _iter_scopes(fold_keys, has_overall_scope)
            ]
            key_columns = {name: pa.array(values[row_indices], pa.string()) for name, values in row_keys.items()}
            for model_index, (model_spec, table) in enumerate(zip(model_group, tables, strict=True)):
                model_keys = spec.get_table_keys(model_spec) | {"fold": fold, "split": split}
                table.results += [
                    model_keys | scope | {"metric": metric, "value": float(values[model_index])}
                    for scope, metrics in scope_metrics
                    for metric, values in metrics.items()
                ]
                model_columns = {name: pa.repeat(value, len(row_indices)) for name, value in model_keys.items()}
                value_columns = _create_value_columns(spec.targets, target, targets, scores[model_index])
                table.prediction_batches.append(pa.table(key_columns | model_columns | value_columns))
    return tables


def tabulate_test_rows(data: ValidatedCorpus) -> pd.DataFrame:
    """Return the fold, clusters, target value and ratings of each test row, for each target and training set.

    ``truth`` is NaN in a row that has only individual annotations, such as a tie of votes.
    """
    grouping_columns = _get_cluster_columns(data) | _get_source_corpus_column(data)
    tables = []
    for (trained_on, held_out), training_set in data.training_sets.items():
        transfer_columns = {TRAINED_ON: trained_on, HELD_OUT: held_out} if data.transfer_column else {}
        for target in data.corpus.targets:
            tables.append(_tabulate_target_rows(training_set, target, grouping_columns).assign(**transfer_columns))
    return pd.concat(tables, ignore_index=True)


def tabulate_test_details(data: ValidatedCorpus) -> pd.DataFrame:
    """Return all manifest columns and derived texts of the test rows as strings, so that a report needs no manifest."""
    manifest = data.corpus.manifest
    row_keys, texts = _get_row_keys(data), get_text_columns(data)
    excluded_columns = {manifest.find_column(name) for name in (*row_keys, *texts)}
    # A column that data.columns maps is stored once, under its name in the file.
    for standard_name, source_name in manifest.options.column_mapping.items():
        if manifest.find_column(source_name) != manifest.find_column(standard_name):
            excluded_columns.add(manifest.find_column(standard_name))
    columns = {name: list(manifest.get_strings(name)) for name in manifest.frame if name not in excluded_columns}
    test_indices = np.unique(np.concatenate([fold.test for fold in data.splits.folds]))
    return pd.DataFrame(row_keys | columns | texts).iloc[test_indices]


def tabulate_learned_weights(model: AffectModule) -> pd.DataFrame:
    """Return weights.csv. A member's modality weights sum to 1, and so do the layer weights of each feature."""
    return pd.DataFrame(list(model.iter_learned_weights()), columns=WEIGHT_COLUMNS).astype({"layer": "Int64"})


def get_text_columns(data: ValidatedCorpus) -> dict[str, list[str]]:
    """Return the manifest's transcript, and every other text column that a feature or a step reads."""
    manifest = data.corpus.manifest
    texts = {"text": list(manifest.get_strings("text"))} if manifest.has_column("text") else {}
    for name, column in data.pipeline.columns.items():
        if column.kind == "text":
            texts[name] = list(map(str, column.items))
    return texts


def list_transcribed_features(config: PipelineConfig) -> list[str]:
    """Return the features that read text derived from audio, through any chain of steps or through a Context."""

    def reads_transcript(operation: object) -> bool:
        step = config.steps.get(operation.input) if isinstance(operation, Operation) else None
        if not isinstance(step, Transform):
            return False
        input_kind = config.steps[step.input].writes if step.input in config.steps else config.input_columns[step.input]
        return (input_kind == "audio" and step.writes != "audio") or reads_transcript(step)

    extractors = config.features | {name: config.features[context.of] for name, context in config.contexts.items()}
    return [name for name, extractor in extractors.items() if reads_transcript(extractor)]


def _get_row_keys(data: ValidatedCorpus) -> dict[str, np.ndarray]:
    """Return the columns that identify a row in a stored table: its id, and its corpus and test set if they vary."""
    scope_columns = data.subset_columns
    if CORPUS not in scope_columns and (corpora := find_corpus_column(data.corpus)) is not None:
        scope_columns = {CORPUS: corpora} | scope_columns
    # If transfer runs across another column, that column replaces the corpus, so the ids keep their corpus prefix.
    stores_corpus = np.array_equal(scope_columns.get(CORPUS, ()), data.manifest.corpora)
    return {"id": data.manifest.local_ids if stores_corpus else data.manifest.ids} | scope_columns


def _get_source_corpus_column(data: ValidatedCorpus) -> dict[str, np.ndarray]:
    """Return the column ``source_corpus`` if ``transfer`` runs across another column of several corpora."""
    if CORPUS not in data.subset_columns:
        return {}
    corpora = data.manifest.corpora if data.manifest.corpus_paths else find_corpus_column(data.corpus)
    if corpora is None or np.array_equal(corpora, data.subset_columns[CORPUS]):
        return {}
    return {SOURCE_CORPUS: corpora}


def _get_cluster_columns(data: ValidatedCorpus) -> dict[str, np.ndarray]:
    """Return the recording, duplicate group and dialogue index of each row, from which clusters are formed."""
    corpus, duplicates = data.corpus, data.splitter.duplicates
    hierarchy = GroupHierarchy.from_corpus(corpus, duplicates, allow_shared_audio=False)
    columns = {
        "recording": group_recordings_without_speaker(corpus, duplicates),
        DUPLICATE_GROUP: hierarchy.validation_groupings[-1].group_indices,
    }
    # The turns of a dialogue stay dependent even if the manifest's folds divide it.
    dialogues = Dialogues.from_corpus(corpus)
    return columns | ({DIALOGUE: dialogues.dialogue_indices} if dialogues else {})


def _tabulate_target_rows(
    data: ValidatedCorpus, target: Target, grouping_columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Return the test rows that have a value or an annotation of ``target``. A fixed test set has the fold ``all``."""
    manifest, values = data.corpus.manifest, data.corpus.values[target.name]
    folds = np.full(len(values), "", object)
    for fold in data.splits.folds:
        is_shared = (folds[fold.test] != "") | (len(data.splits.folds) == 1)
        folds[fold.test] = np.where(is_shared, ALL_FOLDS, str(fold.number))
    raters = data.corpus.raters.get(target.name, {})
    columns = {
        **_get_row_keys(data),
        "target": target.name,
        "fold": folds,
        "speaker": "" if manifest.speakers is None else manifest.speakers,
        **grouping_columns,
        "truth": values,
        **{_get_rater_column_name(rater): rater_values for rater, rater_values in raters.items()},
    }
    is_annotated = ~np.isnan(np.stack([values, *raters.values()])).all(0)
    return pd.DataFrame(columns)[(folds != "") & is_annotated]


def _get_rater_column_name(rater: str) -> str:
    if rater.startswith(ANONYMOUS_RATER_PREFIX):
        return ANONYMOUS_RATING_PREFIX + rater.removeprefix(ANONYMOUS_RATER_PREFIX)
    return RATER_PREFIX + rater


def _require_finite_scores(scores: Tensor, ids: np.ndarray) -> None:
    if invalid_ids := ids[~scores.isfinite().all(2).all(0).numpy()].tolist():
        raise InputError(f"The predictions for these ids overflow, so check their features: {format_list(invalid_ids)}")


def _iter_scopes(row_keys: pd.DataFrame, has_overall_scope: bool) -> Iterator[tuple[Scope, np.ndarray | slice]]:
    """Yield each scope with its row indices: all rows, then each corpus, then each test set within its corpus.

    >>> [scope["corpus"] for scope, _ in _iter_scopes(pd.DataFrame({"corpus": ["b", "a", "b"]}), True)]
    ['all', 'b', 'a']
    """
    levels = [level for level in SCOPE_LEVELS if level in row_keys]
    overall_scope = dict.fromkeys(levels, ALL_SUBSETS)
    if has_overall_scope:
        yield overall_scope, slice(None)
    for depth in range(1, len(levels) + 1):
        for values, rows in row_keys.reset_index(drop=True).groupby(levels[:depth], sort=False):
            if all(values):
                yield overall_scope | dict(zip(levels[:depth], values, strict=True)), rows.index.to_numpy(copy=True)


def _compute_stratified_metrics(
    scorer: Scorer, predictions: Tensor, targets: Tensor, row_keys: pd.DataFrame
) -> dict[str, Tensor]:
    """Return each metric [models] as the weighted mean over the strata, from ``predictions`` [models, rows]."""
    terms = defaultdict(list)
    for rows, weight in find_strata(row_keys):
        for metric, values in scorer.compute_metrics(predictions[:, rows], targets[rows]).items():
            terms[metric].append(weight * values)
    return {metric: torch.stack(metric_terms).sum(0) for metric, metric_terms in terms.items()}


def _create_value_columns(
    all_targets: Sequence[Target], target: Target, targets: Tensor, scores: Tensor
) -> dict[str, pa.Array]:
    """Return the columns ``truth``, ``prediction`` and ``prob_CLASS`` from one model's ``scores`` [rows, outputs].

    All of a run's targets share one schema, so ratings are stored as strings if any of ``all_targets`` has classes.
    """
    all_classes = dict.fromkeys(label for run_target in all_targets for label in run_target.classes)
    value_type = pa.string() if all_classes else pa.float64()
    values = {"truth": targets, "prediction": target.to_predictions(scores).double()}
    columns = {
        name: pa.array(target.decode_predictions(tensor.numpy())).cast(value_type) for name, tensor in values.items()
    }
    columns |= {PROBABILITY_PREFIX + label: pa.nulls(len(targets), pa.float32()) for label in all_classes}
    for index, label in enumerate(target.classes):
        columns[PROBABILITY_PREFIX + label] = pa.array(scores[:, index].numpy())
    return columns
