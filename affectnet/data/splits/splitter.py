"""Creation and validation of leakage-free folds."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd

from affectnet.data.corpus import Corpus
from affectnet.data.labels.columns import TargetKind
from affectnet.data.leakage.duplicates import DuplicateIndex
from affectnet.data.leakage.speakers import summarize_duplicates
from affectnet.data.leakage.target_leakage import find_target_leakage
from affectnet.data.settings import LEAVE_ONE_SPEAKER_OUT, DataSettings
from affectnet.data.spec import EnsembleSpec, TrainingSet
from affectnet.data.splits.folds import Fold, Splits, create_splits, get_manifest_partitions, summarize_speakers
from affectnet.data.splits.groups import DIALOGUE_UNIT, Dialogues, GroupHierarchy
from affectnet.data.splits.transfer import create_transfer_splits, read_domains
from affectnet.data.targets import Target
from affectnet.errors import DataError, InputError, ValidationIssue, raise_for_issues
from affectnet.io.cache import Cache
from affectnet.runs.migrations import has_folds_that_split_dialogues
from affectnet.runs.notes import Note, NoteCode

# With data.seeds set to auto, at least this many models score each test row.
MIN_ENSEMBLE_SIZE = 5
MAX_FOLD_SEED_COUNT = 1000
MIN_ROW_COUNTS = {"train": 2, "val": 1, "test": 1}
IGNORE_DIALOGUES_HINT = "To ignore the dialogue column, set data.columns to {dialogue: null}."


class FoldSplitter:
    """A splitter that keeps speakers, duplicates and dialogues within one partition.

    Args:
        corpus: The rows to split.
        settings: The data settings.
        cache: The cache of audio fingerprints.
        checkpoint_spec: The spec of a trained model, whose grouping rules are applied to reproduce its folds.
    """

    def __init__(
        self, corpus: Corpus, settings: DataSettings, cache: Cache, checkpoint_spec: EnsembleSpec | None = None
    ) -> None:
        self._settings, self._checkpoint_spec = settings, checkpoint_spec
        self._reported_manifest = corpus.manifest
        self.groups_duplicates = checkpoint_spec is None or checkpoint_spec.groups_duplicates
        detects_near_duplicates = checkpoint_spec is None or checkpoint_spec.detects_near_duplicates
        if not detects_near_duplicates and corpus.manifest.placeholder_speakers:
            # Folds without near-duplicate detection also treat placeholder speakers as real ones.
            corpus = replace(corpus, manifest=replace(corpus.manifest, placeholder_speakers=frozenset()))
        self._corpus = corpus
        self.duplicates = DuplicateIndex(corpus, cache, detects_near_duplicates)

    def find_leakage(self, check_partitions: bool = True) -> Iterator[ValidationIssue]:
        """Yield the targets among the inputs and, with ``check_partitions``, duplicates across the manifest's split."""
        if not self.groups_duplicates:
            return
        yield from find_target_leakage(self._corpus, self._settings.trusted_columns)
        if check_partitions and not self._settings.allow_shared_audio:
            partitions = get_manifest_partitions(self._corpus.manifest, self._settings.folds)
            yield from self.duplicates.check_partitions(partitions)

    def find_label_conflicts(self) -> Iterator[tuple[int, int, str]]:
        """Yield each row that repeats the clip of an earlier row, with that row and a target in which they differ."""
        for row, other_row in sorted(dict(self.duplicates.find_identical_clips()).items()):
            for target_name, values in self._corpus.values.items():
                if abs(values[row] - values[other_row]) > 0:  # False if either is NaN.
                    yield row, other_row, target_name
                    break

    def create_splits(self) -> Splits:
        """Create the folds, with notes on any remaining leakage."""
        manifest, fold_count = self._corpus.manifest, self._settings.folds
        hierarchy = self._create_hierarchy()
        dialogues = Dialogues.from_corpus(self._corpus, get_manifest_partitions(manifest, fold_count))
        if dialogues and self._checkpoint_spec:
            fingerprint = self._checkpoint_spec.split_fingerprint
            if has_folds_that_split_dialogues(
                fingerprint, lambda: create_splits(manifest, fold_count, hierarchy).fingerprint
            ):
                dialogues = None
        with self._group_dialogues(dialogues, hierarchy) as merged_hierarchy:
            splits = create_splits(manifest, fold_count, merged_hierarchy)

        notes = list(splits.split_notes)
        grouping = merged_hierarchy.test_groupings[0]
        if "dev" not in manifest.splits and grouping.unit == DIALOGUE_UNIT and grouping.is_ordered:
            message = f"To keep dialogues intact, some speakers were split across partitions. {IGNORE_DIALOGUES_HINT}"
            notes.append(Note(message, NoteCode.SPLIT_SPEAKERS))
        if conflict_count := sum(1 for _ in self.find_label_conflicts()):
            message = f"Rows with the audio of another row but another label or rating: {conflict_count}."
            notes.append(Note(message, NoteCode.CONFLICTING_LABELS))
        notes += self._summarize_repeated_texts(splits)
        speaker_note = splits.speaker_note
        if manifest is not self._reported_manifest:  # The note must not count placeholders as speakers.
            speaker_note = summarize_speakers(self._reported_manifest, splits.folds)
        duplicate_notes, speaker_note = summarize_duplicates(speaker_note, *self._count_shared_rows(splits))
        return replace(splits, split_notes=notes + duplicate_notes, speaker_note=speaker_note)

    def create_transfer_splits(self, column: str) -> dict[TrainingSet, Splits]:
        """Create the folds of each training set of a cross-corpus study over ``column``."""
        self._require_single_domain_dialogues(column)
        with self._group_dialogues(Dialogues.from_corpus(self._corpus), self._create_hierarchy()) as hierarchy:
            return create_transfer_splits(self._corpus, column, self._settings.folds, hierarchy)

    def _create_hierarchy(self) -> GroupHierarchy:
        if self.groups_duplicates:
            return GroupHierarchy.from_corpus(self._corpus, self.duplicates, self._settings.allow_shared_audio)
        return GroupHierarchy.from_speaker_column(self._corpus.manifest)

    @contextmanager
    def _group_dialogues(self, dialogues: Dialogues | None, hierarchy: GroupHierarchy) -> Iterator[GroupHierarchy]:
        """Yield ``hierarchy`` with each dialogue in one group, and add a hint to the errors that this may cause."""
        merged = dialogues.merge_groups(hierarchy) if dialogues else hierarchy
        try:
            if self._settings.folds == LEAVE_ONE_SPEAKER_OUT and merged.test_groupings[0].unit == DIALOGUE_UNIT:
                raise InputError(
                    f"{self._corpus.manifest.path}: data.folds is 'speaker', but no speaker can be held out together "
                    "with all of their dialogue partners. Set data.folds to a number."
                )
            yield merged
        except InputError as error:
            if merged.test_groupings == hierarchy.test_groupings or isinstance(error, DataError):
                raise
            raise InputError(f"{error} Folds never split a dialogue. {IGNORE_DIALOGUES_HINT}") from error

    def _require_single_domain_dialogues(self, column: str) -> None:
        """Raise if a dialogue spans domains, since dialogue context would leak held-out inputs into training."""
        manifest, turns = self._corpus.manifest, self._corpus.inputs.turns
        if not turns:
            return
        domains = pd.Series(read_domains(manifest, column))
        mismatched_rows = np.flatnonzero(domains != domains.groupby(turns.dialogues).transform("first"))
        if mismatched_rows.size:
            message = f"its dialogue has more than one {column}, and its context would read across them"
            hint = "remove the Context or context_turns, or set study.across to another column."
            raise_for_issues([manifest.create_issue(mismatched_rows[0], message, hint)])

    def _count_shared_rows(self, splits: Splits) -> tuple[int, int]:
        """Count the rows that repeat the audio, and those that repeat only the features, of another partition."""
        # A checkpoint's folds may separate near duplicates, which the notes must still report.
        duplicates = self.duplicates.enable_near_duplicates()
        partitions = splits.get_partitions(self._corpus.manifest)
        audio_pairs = duplicates.find_shared_audio(partitions)
        feature_pairs = duplicates.find_shared_features(partitions)
        return len(audio_pairs), sum(audio_pairs.keys().isdisjoint(pair) for pair in feature_pairs.items())

    def _summarize_repeated_texts(self, splits: Splits) -> Iterator[Note]:
        """Count the test texts that also occur in training. This is no error, as speakers repeat common phrases."""
        for name, column in self._corpus.inputs.columns.items():
            if column.kind != "text":
                continue
            # An empty text has the code -1.
            codes, _ = pd.factorize(pd.Series(column.items, dtype=object).str.casefold().replace("", None))
            repeated_rows = [fold.test[np.isin(codes[fold.test], codes[fold.development])] for fold in splits.folds]
            if row_count := int((codes[np.unique(np.concatenate(repeated_rows))] >= 0).sum()):
                message = f"{row_count} test rows have a text in {name!r} that is also in training or validation."
                yield Note(message, NoteCode.REPEATED_TEXTS)


def resolve_seed_count(settings: DataSettings, splits: Splits) -> int:
    """Return the number of models for each fold, resolving ``data.seeds: auto``."""
    if settings.seeds != "auto":
        return settings.seeds
    folds_per_test_row = sum(np.array_equal(fold.test, splits.folds[0].test) for fold in splits.folds)
    return splits.auto_seed_count or math.ceil(MIN_ENSEMBLE_SIZE / folds_per_test_row)


def check_folds(
    corpus: Corpus, splits: Splits, target_kinds: Mapping[str, TargetKind], seed_count: int
) -> Iterator[ValidationIssue]:
    """Yield an issue for each fold that lacks the rows, values or classes that its models need."""
    fold_seed_count = len(splits.folds) * seed_count
    if fold_seed_count > MAX_FOLD_SEED_COUNT:
        message = f"the number of folds times data.seeds must be at most {MAX_FOLD_SEED_COUNT}, got {fold_seed_count}"
        yield ValidationIssue(corpus.manifest.path, None, message, "use fewer folds or seeds.")
        return
    yield from _check_test_columns(corpus, splits)
    for target in corpus.targets:
        yield from _check_target_variance(corpus, splits, target)
        for fold in splits.folds:
            yield from _check_row_counts(corpus, fold, target, seed_count)
            if target.classes and not isinstance(target_kinds[target.name], list):
                yield from _check_test_labels(corpus, fold, target)


def _check_row_counts(corpus: Corpus, fold: Fold, target: Target, seed_count: int) -> Iterator[ValidationIssue]:
    """Yield an issue for each split of ``fold`` that has too few labelled rows."""
    repeats = range(min(seed_count, len(fold.validation_sets)))
    for split, min_row_count in MIN_ROW_COUNTS.items():
        if not (fold.test if split == "test" else fold.development).size:
            continue
        row_count = min(
            corpus.select_labeled_rows(fold.get_row_indices(split, repeat), target.name).size for repeat in repeats
        )
        if row_count < min_row_count:
            hint = "set the split of unlabelled rows to 'unused', label more rows, or use fewer folds."
            if split == "train" and fold.training_subsets:
                hint = "raise data.train_fraction."
            message = f"fold {fold.number} has {row_count} {split} rows with a {target.name}"
            yield ValidationIssue(corpus.manifest.path, None, message, hint)


def _check_test_labels(corpus: Corpus, fold: Fold, target: Target) -> Iterator[ValidationIssue]:
    """Yield an issue for each test row whose class does not occur in training, which is usually a typo."""
    values = corpus.values[target.name]
    test_rows = corpus.select_labeled_rows(fold.test, target.name)
    hint = f"correct the spelling, or list all classes in data.targets: {{{target.name}: [...]}}."
    for row in test_rows[~np.isin(values[test_rows], values[fold.development])]:
        label = target.classes[int(values[row])]
        yield corpus.manifest.create_issue(row, f"unknown label {label!r}: only fold {fold.number} has it", hint)


def _check_target_variance(corpus: Corpus, splits: Splits, target: Target) -> Iterator[ValidationIssue]:
    """Yield an issue if ``target`` is constant in the development rows of all folds together, or of any fold."""
    scopes = {"row that is not test": splits.development}
    scopes |= {f"training and validation row of fold {fold.number}": fold.development for fold in splits.folds}
    for scope, rows in scopes.items():
        values = corpus.values[target.name][corpus.select_labeled_rows(rows, target.name)]
        if values.size > 1 and (values == values[0]).all():
            value = repr(target.classes[int(values[0])]) if target.classes else f"{values[0]:g}"
            message = f"{target.name} is constant: it is {value} in every {scope}"
            hint = "check the column, or add rows with other values."
            yield ValidationIssue(corpus.manifest.path, None, message, hint)
            return


def _check_test_columns(corpus: Corpus, splits: Splits) -> Iterator[ValidationIssue]:
    """Yield an issue for each feature column that has values, but none in a test row."""
    test_rows = np.concatenate([fold.test for fold in splits.folds])
    if not test_rows.size:
        return
    target_names = {target.name for target in corpus.targets}
    for feature_name, table in corpus.inputs.tables.items():
        is_present = table.loc[:, table.iloc[test_rows[0]].isna()].notna()
        empty_columns = is_present.columns[is_present.any() & ~is_present.iloc[test_rows].any()]
        for column in empty_columns.difference(target_names):
            message = f"column {column!r} of feature {feature_name!r} has values, but none in the test rows"
            yield ValidationIssue(corpus.manifest.path, None, message, "fill it in, or remove it from the feature.")
