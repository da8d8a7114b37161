"""Folds for cross-corpus evaluation: training on one domain, and on all domains but one.

A domain is a corpus, or a value of any other column. Domains may share speakers, so each fold tests only the speakers
that it was not trained on.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from affectnet.data.corpus import MAX_DOMAIN_COUNT, Corpus, is_reserved_domain_name
from affectnet.data.spec import TrainingSet
from affectnet.data.splits.folds import DEFAULT_FOLD_COUNT, Fold, Splits, create_fold, partition_rows
from affectnet.data.splits.groups import GroupHierarchy
from affectnet.errors import InputError, ValidationIssue, raise_for_issues, suggest_choice
from affectnet.io.manifest import CORPUS, Manifest
from affectnet.io.normalization import normalize_label, normalize_text
from affectnet.io.tables.cells import is_missing
from affectnet.runs.scopes import OTHER_CORPORA


def read_domains(manifest: Manifest, column: str) -> np.ndarray:
    """Return each row's value in ``column``, with one spelling for each domain."""
    if not manifest.has_column(column):
        raise InputError(
            f"transfer needs several corpora, but there is no column {column!r} "
            f"({suggest_choice(column, manifest.frame.columns)}). Name the corpora in data.manifest, as in "
            "{emodb: emodb.csv, nemo: nemo.csv}, or set study.across to a column."
        )
    if manifest.corpus_paths and column.casefold() == CORPUS:
        domains = manifest.corpora
    else:
        cells = manifest.get_strings(column)
        hint = "fill it in, or exclude these rows with data.where."
        empty_rows = np.flatnonzero(is_missing(cells))
        raise_for_issues(manifest.create_issue(row, f"its {column} is empty", hint) for row in empty_rows)
        # Reversed, so that the first spelling in the manifest is used.
        spellings = {normalize_label(cell): normalize_text(cell) for cell in reversed(cells.unique())}
        domains = cells.map({cell: spellings[normalize_label(cell)] for cell in cells.unique()}).to_numpy(object)
    names = set(domains)
    if not 1 < len(names) <= MAX_DOMAIN_COUNT:
        raise InputError(f"transfer takes 2 to {MAX_DOMAIN_COUNT} values of {column}, got {len(names)}.")
    for name in filter(is_reserved_domain_name, names):
        raise InputError(f"The {column} {name!r} is not allowed in the result tables. Rename it with data.relabel.")
    return domains


def create_transfer_splits(
    corpus: Corpus, column: str, fold_count: int | str, hierarchy: GroupHierarchy
) -> dict[TrainingSet, Splits]:
    """Create the folds of each training set of ``transfer``. Their notes describe the whole study."""
    manifest, domains = corpus.manifest, read_domains(corpus.manifest, column)
    _require_targets_in_all_domains(corpus, domains)
    corpora = domains if column.casefold() == CORPUS else manifest.corpora
    is_trainable = ~pd.Series(manifest.splits == "test").groupby(corpora).transform("all").to_numpy()
    if not is_trainable.any():
        raise InputError("Every corpus is for testing only, so there are no training rows.")

    folds_by_set: dict[TrainingSet, list[Fold]] = {}
    for domain in pd.unique(domains[is_trainable]):
        rows = np.flatnonzero(is_trainable & (domains == domain))
        try:
            folds_by_set[TrainingSet(domain)] = list(_create_domain_folds(manifest, rows, fold_count, hierarchy))
        except InputError as error:
            hint = "Exclude it with data.where or, if it is a named corpus, set its test_only to true."
            raise InputError(f"{domain} cannot be cross-validated. {hint}\n{error}") from error
    for domain in pd.unique(domains):
        test, development = np.flatnonzero(domains == domain), np.flatnonzero(is_trainable & (domains != domain))
        # With a single other domain, the models trained on that domain already score this one.
        if len(set(domains[development])) > 1:
            folds = list(_create_held_out_folds(manifest, test, development, fold_count, hierarchy))
            if folds:
                folds_by_set[TrainingSet(OTHER_CORPORA, domain)] = folds

    descriptions = [f"Each {column} is cross-validated, and its models also score the others."]
    if any(training_set.held_out for training_set in folds_by_set):
        descriptions[0] += " Then each is held out in turn."
    if manifest.has_column("fold") or len(set(manifest.splits[is_trainable]) - {""}) > 1:
        descriptions.append("The splits and folds in the manifests are not used.")
    study = Splits.from_folds(manifest, [fold for folds in folds_by_set.values() for fold in folds], descriptions)
    # One seed suffices, as the folds of a training set already form an ensemble for the other domains.
    return {
        training_set: replace(
            Splits.from_folds(manifest, folds),
            split_notes=study.split_notes,
            speaker_note=study.speaker_note,
            auto_seed_count=1,
        )
        for training_set, folds in folds_by_set.items()
    }


def _require_targets_in_all_domains(corpus: Corpus, domains: np.ndarray) -> None:
    hint = "run transfer on one target at a time, and exclude the rows that lack it."
    raise_for_issues(
        ValidationIssue(corpus.manifest.path, None, f"no row of {domain} has a {target_name}", hint)
        for target_name, values in corpus.values.items()
        for domain in pd.unique(domains)
        if np.isnan(values[domains == domain]).all()
    )


def _create_domain_folds(
    manifest: Manifest, domain_rows: np.ndarray, fold_count: int | str, hierarchy: GroupHierarchy
) -> Iterator[Fold]:
    """Cross-validate one domain. Each fold also tests the rows of other domains whose speakers it does not train on."""
    speakers = hierarchy.test_groupings[0].group_indices
    other_rows = np.setdiff1d(np.arange(len(manifest.ids)), domain_rows)
    partitions, _ = partition_rows(manifest, domain_rows, fold_count, hierarchy.test_groupings)
    for index, held_out_rows in enumerate(partitions):
        development = np.setdiff1d(domain_rows, held_out_rows)
        test = np.union1d(held_out_rows, other_rows[~np.isin(speakers[other_rows], speakers[development])])
        yield create_fold(manifest, index + 1, index, development, test, hierarchy)


def _create_held_out_folds(
    manifest: Manifest, test: np.ndarray, development: np.ndarray, fold_count: int | str, hierarchy: GroupHierarchy
) -> Iterator[Fold]:
    """Hold out one domain as a fixed test set or, if it shares many speakers with the others, cross-validate those."""
    speakers = hierarchy.test_groupings[0].group_indices
    fold_count = DEFAULT_FOLD_COUNT if isinstance(fold_count, str) else fold_count
    has_test_speaker = np.isin(speakers[development], speakers[test])
    if has_test_speaker.mean() <= 1 / DEFAULT_FOLD_COUNT:
        development = development[~has_test_speaker]
        validation_sets, _ = partition_rows(manifest, development, fold_count, hierarchy.validation_groupings)
        yield from (Fold(number, development, [rows], test) for number, rows in enumerate(validation_sets, start=1))
        return
    test_sets, _ = partition_rows(manifest, test, fold_count, hierarchy.test_groupings)
    for index, fold_test in enumerate(test_sets):
        fold_development = development[~np.isin(speakers[development], speakers[fold_test])]
        if fold_development.size:
            yield create_fold(manifest, index + 1, index, fold_development, fold_test, hierarchy)
