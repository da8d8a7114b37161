"""The config best/TARGET.yaml, with which ``fit`` reproduces the model that a study ranked first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from affectnet.data.datamodule import AffectData
from affectnet.data.validation import ValidatedCorpus
from affectnet.errors import InputError
from affectnet.features import Feature
from affectnet.features.context import select_with_sources
from affectnet.features.pipeline.config import get_trainable_encoders
from affectnet.models.end_to_end.settings import has_frames
from affectnet.runs.directory import REUSED_ROWS_WARNING, RunDirectory
from affectnet.runtime.files import atomic_write
from affectnet.runtime.progress import suppress_progress_bars
from affectnet.studies.conditions import suppress_notes
from affectnet.studies.designs import StudyDesign, replace_argument
from affectnet.training.experiment import Experiment, dump_config


def write_best_config(
    run_directory: RunDirectory, experiment: Experiment, design: StudyDesign, summary_row: pd.Series
) -> None:
    """Write the ``fit`` config for the model in ``summary_row``, a row of statistics/summary.csv."""
    target, inputs = summary_row["target"], summary_row["features"].split("+")
    study_corpus = design.data.validated_corpus
    setting = design.get_setting(summary_row)
    data = setting.apply_to_data(design.data)
    features = design.configure_features(summary_row, data.settings.features)
    model = setting.apply_to_model(experiment.model)
    if model.hparams.get("fusion") == "cross_attention" and sum(has_frames(features[name]) for name in inputs) < 2:
        model.fusion = "project"  # The study trained no cross-attention either, and fit would refuse it.
    keeps_targets = design.backend.trains_targets_jointly
    data = _minimize_data(data, features, inputs, target, study_corpus, keeps_targets)
    if model.add_source_features(data).settings.input_features != data.settings.input_features:
        model.init_from = None  # Without the source's features, the study's model did not use the source either.
    best_experiment = replace(
        experiment,
        data=data,
        model=model,
        trainer=experiment.trainer | setting.get_overrides("trainer"),
    )
    config = best_experiment.to_config(run_directory)
    del config["study"]
    if config["trainer"]["devices"] == "auto":
        config["trainer"]["devices"] = 1
    header = "" if "test" in study_corpus.manifest.splits else f"# {REUSED_ROWS_WARNING}\n"
    with atomic_write(run_directory.get_best_config_path(target)) as temporary_path:
        temporary_path.write_text(header + dump_config(config), "utf-8")


def _minimize_data(
    data: AffectData,
    features: Mapping[str, Feature],
    inputs: Sequence[str],
    target: str,
    study_corpus: ValidatedCorpus,
    keeps_targets: bool,
) -> AffectData:
    """Return a copy of ``data`` for the model that predicts ``target`` from the ``inputs`` among ``features``.

    Every feature and target affects which rows are used and how they are split. Those that the model does not need are
    therefore omitted only if the rows and folds remain those of ``study_corpus``. With ``keeps_targets``, the model
    needs all targets.
    """
    settings = data.settings
    features = dict(features)
    for name, encoder in get_trainable_encoders(features).items():
        if name not in inputs:
            features[name] = replace_argument(encoder, "trainable_layers", 0)

    feature_sets = [select_with_sources(inputs, features)]
    if len(feature_sets[0]) < len(features):
        feature_sets.append(features)
    target_sets = [settings.target_kinds]
    if len(settings.target_kinds) > 1 and not keeps_targets:
        target_sets.insert(0, {target: settings.target_kinds[target]})
    *reduced_candidates, complete_data = (
        data.copy(
            features=feature_set,
            inputs=None if list(feature_set) == list(inputs) else list(inputs),
            targets=targets,
            soft_labels=settings.soft_labels and any(name in study_corpus.corpus.votes for name in targets),
        )
        for targets, feature_set in product(target_sets, feature_sets)
    )
    for candidate in reduced_candidates:
        if _has_same_rows(candidate, study_corpus, target):
            return candidate
    return complete_data


def _has_same_rows(data: AffectData, study_corpus: ValidatedCorpus, target: str) -> bool:
    """Return whether a model of ``target`` gets the same rows and folds from ``data`` as in the study."""
    try:
        with suppress_notes(), suppress_progress_bars(True):
            candidate = data.validate_corpus()
    except InputError:  # Without some feature, rows may fail a check that they passed in the study.
        return False
    # A text-only model also trains on the augmented copies of its rows, which exist only with an audio feature.
    loses_augmented_copies = candidate.settings.augment.enabled and not candidate.corpus.inputs.clips
    return (
        not loses_augmented_copies
        and candidate.splits.fingerprint == study_corpus.splits.fingerprint
        and np.array_equal(candidate.manifest.ids, study_corpus.manifest.ids)
        and np.array_equal(candidate.corpus.values[target], study_corpus.corpus.values[target], equal_nan=True)
    )
