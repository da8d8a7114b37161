"""Assignment of manifest rows to folds. It never reads labels, so test labels cannot influence a split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import pandas as pd

from affectnet.data.corpus import Corpus
from affectnet.data.leakage.speakers import TRUST_SPEAKERS_HINT, summarize_speaker_overlap
from affectnet.data.settings import LEAVE_ONE_SPEAKER_OUT
from affectnet.data.splits.groups import GroupHierarchy, Grouping, sort_naturally
from affectnet.errors import InputError, ValidationIssue, format_list, raise_for_issues
from affectnet.io.cache import digest_json
from affectnet.io.manifest import Manifest
from affectnet.io.normalization import normalize_id
from affectnet.runs.notes import Note, NoteCode

DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class Fold:
    """The row indices of one fold.

    Attributes:
        number: The fold's label in the result tables.
        development: The training and validation rows together.
        validation_sets: Subsets of ``development``. The fold's seeds cycle through them, so that its ensemble trains
            on every speaker.
        test: The held-out rows.
        training_subsets: With ``data.train_fraction``, the training rows that go with each validation set. By default
            these are all the remaining development rows.
    """

    number: int
    development: np.ndarray
    validation_sets: list[np.ndarray]
    test: np.ndarray
    training_subsets: list[np.ndarray] | None = None

    def get_row_indices(self, split: str, repeat: int) -> np.ndarray:
        """Return the rows of ``split`` ("train", "val" or "test") for the fold's seed with index ``repeat``."""
        if split == "test":
            return self.test
        index = repeat % len(self.validation_sets)
        if split == "val":
            return self.validation_sets[index]
        if self.training_subsets:
            return self.training_subsets[index]
        return np.setdiff1d(self.development, self.validation_sets[index])

    def get_training_sets(self) -> list[np.ndarray]:
        """Return the training rows that go with each validation set."""
        return [self.get_row_indices("train", repeat) for repeat in range(len(self.validation_sets))]


@dataclass(frozen=True)
class Splits:
    """All folds of a run.

    Attributes:
        folds: The folds.
        split_notes: How the folds were created, and any leakage between their partitions.
        speaker_note: Whether the test scores are speaker-independent.
        fingerprint: A digest of the row ids in each partition, which checkpoints store.
        auto_seed_count: The value of ``data.seeds: auto``, if it does not follow from the folds.
    """

    folds: list[Fold]
    split_notes: list[Note]
    speaker_note: Note
    fingerprint: str
    auto_seed_count: int | None = None

    @classmethod
    def from_folds(cls, manifest: Manifest, folds: list[Fold], rule_descriptions: Sequence[str] = ()) -> Self:
        """Compute the fingerprint and the speaker note of ``folds``."""
        ids_by_fold = [
            [sorted(manifest.ids[rows]) for rows in (fold.development, *fold.validation_sets, fold.test)]
            for fold in folds
        ]
        notes = [Note(description, NoteCode.SPLIT_RULE) for description in rule_descriptions]
        return cls(folds, notes, summarize_speakers(manifest, folds), digest_json(ids_by_fold))

    @property
    def notes(self) -> list[Note]:
        return [*self.split_notes, self.speaker_note]

    @cached_property
    def development(self) -> np.ndarray:
        """The rows that any fold trains or validates on."""
        return np.unique(np.concatenate([fold.development for fold in self.folds]))

    @property
    def has_test(self) -> bool:
        return any(fold.test.size for fold in self.folds)

    def get_partitions(self, manifest: Manifest) -> np.ndarray:
        """Return the name of each row's split or, under cross-validation, of the fold that holds it out."""
        partitions = manifest.splits.copy()
        if "test" not in partitions and "dev" not in partitions:
            for fold in self.folds:
                partitions[fold.test] = f"fold {fold.number}"
        return partitions


def summarize_speakers(manifest: Manifest, folds: Sequence[Fold]) -> Note:
    """Return the note that states whether the test scores of ``folds`` are speaker-independent."""
    if not any(fold.test.size for fold in folds):
        return Note(
            "No row's split is test, so there is no test score. The dev rows selected the epochs, so their scores are "
            "optimistic.",
            NoteCode.NO_TEST_ROWS,
        )
    speakers_and_test_rows = [(set(manifest.speaker_labels[fold.development]), fold.test) for fold in folds]
    return summarize_speaker_overlap(manifest, speakers_and_test_rows)


def get_manifest_partitions(manifest: Manifest, fold_count: int | str) -> np.ndarray:
    """Return the name of each row's split or fold, as far as the manifest specifies it."""
    has_split = "test" in manifest.splits or "dev" in manifest.splits
    if has_split or not manifest.has_column("fold") or fold_count == LEAVE_ONE_SPEAKER_OUT:
        return manifest.splits
    return np.array([f"fold {name}" for name in _get_fold_names(manifest)], object)


def create_splits(manifest: Manifest, fold_count: int | str, hierarchy: GroupHierarchy) -> Splits:
    """Create the folds by the rule that the manifest's columns select.

    With dev rows, the manifest's split is the only fold. With train and test rows, the train rows are divided into
    validation folds that share the test set. Otherwise all rows are cross-validated.

    Args:
        manifest: The rows.
        fold_count: The value of ``data.folds``.
        hierarchy: The groups to keep in one partition.
    """
    train, dev, test = (np.flatnonzero(manifest.splits == name) for name in ("train", "dev", "test"))
    has_split, is_loso = bool(dev.size or test.size), fold_count == LEAVE_ONE_SPEAKER_OUT
    if has_split and not train.size:
        hint = "mark some rows as train, or cross-validate by setting data.columns to {split: null}."
        raise_for_issues([ValidationIssue(manifest.path, None, "no row's split is train", hint)])
    if has_split and is_loso:
        message = "data.folds is 'speaker' (leave-one-speaker-out), but the rows have a split"
        hint = "remove data.folds, or set data.columns to {split: null}."
        raise_for_issues([ValidationIssue(manifest.path, None, message, hint)])

    if dev.size:
        folds = [Fold(1, np.union1d(train, dev), [dev], test)]
        description = f"The manifest's split: {train.size} train, {dev.size} dev and {test.size} test rows."
    elif test.size:
        validation_sets, grouping = partition_rows(manifest, train, fold_count, hierarchy.validation_groupings)
        folds = [Fold(number, train, [rows], test) for number, rows in enumerate(validation_sets, start=1)]
        description = (
            f"{len(folds)} {_format_fold_kind(grouping)} of the {train.size} train rows, each scored on the "
            f"{test.size} test rows."
        )
    else:
        folds, description = _create_cross_validation_folds(manifest, fold_count, hierarchy)
    descriptions = [description]
    if manifest.has_column("fold") and (has_split or is_loso):
        reason = "data.folds is speaker" if is_loso else "the split column divides the rows"
        descriptions.append(f"The fold column is not used, as {reason}.")
    return Splits.from_folds(manifest, folds, descriptions)


def _create_cross_validation_folds(
    manifest: Manifest, fold_count: int | str, hierarchy: GroupHierarchy
) -> tuple[list[Fold], str]:
    """Return folds that hold out each row once, and their description."""
    rows, is_loso = np.arange(len(manifest.ids)), fold_count == LEAVE_ONE_SPEAKER_OUT
    if manifest.has_column("fold") and not is_loso:
        test_sets, fold_kind = _read_fold_column(manifest)
    else:
        partitions, grouping = partition_rows(manifest, rows, fold_count, hierarchy.test_groupings)
        test_sets = dict(enumerate(partitions, start=1))
        fold_kind = grouping.unit if is_loso else _format_fold_kind(grouping)
    folds = [
        create_fold(manifest, number, index, np.setdiff1d(rows, test), test, hierarchy)
        for index, (number, test) in enumerate(test_sets.items())
    ]
    preposition = "by" if is_loso else "in"
    return folds, (
        f"{rows.size} rows {preposition} {len(folds)} {fold_kind}, each held out in turn; validation is from the rest."
    )


def create_fold(
    manifest: Manifest, number: int, rotation: int, development: np.ndarray, test: np.ndarray, hierarchy: GroupHierarchy
) -> Fold:
    """Create a fold whose validation sets partition ``development``.

    The sets are rotated by ``rotation``, so that folds with a single seed do not all validate on the same speakers.
    """
    validation_sets, _ = partition_rows(manifest, development, DEFAULT_FOLD_COUNT, hierarchy.validation_groupings)
    start = rotation % len(validation_sets)
    return Fold(number, development, validation_sets[start:] + validation_sets[:start], test)


def _format_fold_kind(grouping: Grouping) -> str:
    return {"rows": "folds", "speakers": "speaker-grouped folds"}.get(grouping.unit, f"folds (by {grouping.unit})")


def partition_rows(
    manifest: Manifest, rows: np.ndarray, fold_count: int | str, groupings: Sequence[Grouping]
) -> tuple[list[np.ndarray], Grouping]:
    """Divide ``rows`` into partitions of similar size that share no group.

    Args:
        manifest: The table that ``rows`` index.
        rows: The row indices to divide.
        fold_count: The number of partitions, or "speaker" for one per speaker. A count of up to
            ``DEFAULT_FOLD_COUNT`` is reduced to the number of groups.
        groupings: The candidate groupings, from coarsest to finest.

    Returns:
        The row indices of each partition, and the grouping that was used.
    """
    if isinstance(fold_count, str):
        return _partition_by_speaker(manifest, rows, groupings[0]), groupings[0]
    for index, grouping in enumerate(groupings):
        groups = grouping.get_groups(rows)
        group_count = len(set(groups))
        has_too_few_groups = fold_count > max(group_count, DEFAULT_FOLD_COUNT)
        has_speaker_fallback = any(fallback.is_ordered for fallback in groupings[index + 1 :])
        if group_count < 2 or (has_too_few_groups and has_speaker_fallback):
            continue
        if has_too_few_groups:
            raise InputError(
                f"{manifest.path}: too few {grouping.unit} ({group_count}) to divide into {fold_count} folds. "
                "Lower data.folds."
            )
        partitions = _assign_groups(groups, manifest.corpora[rows], min(fold_count, group_count))
        return [rows[indices] for indices in partitions], grouping
    unit = groupings[0].unit
    override_hint = "" if unit == "speakers" else " To divide them anyway, set data.allow_shared_audio to true."
    raise InputError(
        f"{manifest.path}: too few {unit} (1) to hold any out. Add more, or specify a train, dev and test split in "
        f"the manifest.{override_hint}"
    )


def _assign_groups(groups: np.ndarray, corpora: np.ndarray, partition_count: int) -> list[np.ndarray]:
    """Run ``GroupKFold`` within each corpus, and return the indices into ``groups`` of each partition."""
    from sklearn.model_selection import GroupKFold

    partitions = [np.arange(0)] * partition_count
    # Shared audio can link speakers of two corpora. Such a group counts towards the corpus of its first row.
    group_corpora = pd.Series(corpora).groupby(groups).transform("first")
    for indices in group_corpora.groupby(group_corpora, sort=False).indices.values():
        split_count = min(partition_count, len(set(groups[indices])))
        subsets = [indices]
        if split_count > 1:
            subsets = [indices[test] for _, test in GroupKFold(split_count).split(indices, groups=groups[indices])]
        smallest_first = np.argsort([len(partition) for partition in partitions], kind="stable")
        for partition_index, subset in zip(smallest_first, subsets, strict=False):
            partitions[partition_index] = np.union1d(partitions[partition_index], subset)
    return partitions


def _partition_by_speaker(manifest: Manifest, rows: np.ndarray, grouping: Grouping) -> list[np.ndarray]:
    groups = pd.Series(rows).groupby(grouping.get_groups(rows))
    if manifest.speakers is None or not manifest.speaker_labels[rows].all() or groups.ngroups < 2:
        hint = f" Each speaker has only one clip. {TRUST_SPEAKERS_HINT}" if manifest.placeholder_speakers else ""
        raise InputError(
            f"{manifest.path}: data.folds is 'speaker', which requires at least two speakers and a speaker in every "
            f"row. Add a speaker column, or set data.speaker_pattern.{hint}"
        )
    return [speaker_rows.to_numpy() for _, speaker_rows in groups]


def _get_fold_names(manifest: Manifest) -> np.ndarray:
    return np.array([normalize_id(cell.lower()) for cell in manifest.get_strings("fold")], object)


def _read_fold_column(manifest: Manifest) -> tuple[dict[int, np.ndarray], str]:
    """Return the test rows by fold number, and a description of the folds."""
    names = _get_fold_names(manifest)
    unique_names = sort_naturally(names)
    if len(unique_names) < 2:
        raise InputError(
            f"{manifest.path}: every row is in fold {unique_names[0]!r}. Use at least two folds, or remove the column."
        )
    if all(name.isdecimal() for name in unique_names):
        return {int(name): np.flatnonzero(names == name) for name in unique_names}, "folds of the manifest"
    names_by_number = dict(enumerate(unique_names, start=1))
    legend = format_list(f"{number} = {name}" for number, name in names_by_number.items())
    test_sets = {number: np.flatnonzero(names == name) for number, name in names_by_number.items()}
    return test_sets, f"folds of the manifest ({legend})"


def subsample_training_speakers(splits: Splits, corpus: Corpus, fraction: float) -> Splits:
    """Restrict each fold's training rows to ``fraction`` of its speakers, for a learning curve.

    The subsets are nested across fractions. Each corpus is subsampled separately and keeps at least one speaker. A
    row without a speaker counts as one speaker, and speakers without labelled rows do not count.
    """
    if fraction == 1:
        return splits
    manifest = corpus.manifest
    speakers = np.where(manifest.speaker_labels == "", " " + manifest.ids.astype(object), manifest.speaker_labels)
    # The order depends only on the labels, so it is the same for every fraction, fold and seed.
    table = pd.DataFrame({"corpus": manifest.corpora, "hash": pd.util.hash_array(speakers.astype(object))})

    def subsample_rows(rows: np.ndarray) -> np.ndarray:
        labeled_sets = (corpus.select_labeled_rows(rows, target.name, soft=True) for target in corpus.targets)
        rows = reduce(np.union1d, labeled_sets, rows[:0])
        speaker_ranks = table.iloc[rows].groupby("corpus")["hash"].rank(method="dense")
        speaker_counts = speaker_ranks.groupby(table["corpus"]).transform("max")
        return rows[speaker_ranks <= np.maximum(1, np.floor(fraction * speaker_counts + 0.5))]

    folds = [
        replace(fold, training_subsets=[subsample_rows(rows) for rows in fold.get_training_sets()])
        for fold in splits.folds
    ]
    unit = "rows" if manifest.speakers is None else "speakers"
    note = Note(f"Only {fraction:.0%} of each fold's training {unit} were trained on.", NoteCode.TRAIN_FRACTION)
    return replace(splits, folds=folds, split_notes=[*splits.split_notes, note])
