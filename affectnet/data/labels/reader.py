"""Reading of a target from each corpus's columns, raters or votes, onto one rating scale or one set of classes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.polynomial.polyutils import mapdomain

from affectnet.data.labels.columns import (
    TargetColumn,
    TargetKind,
    get_most_common_spellings,
    get_spelling_key,
    infer_target_kind,
)
from affectnet.data.labels.raters import Annotations, RaterColumn
from affectnet.data.labels.scales import find_scale_mismatches
from affectnet.data.labels.votes import are_vote_counts, read_vote_columns
from affectnet.data.settings import CorpusSettings, DataSettings
from affectnet.data.targets import ClassificationTarget, RegressionTarget, Target
from affectnet.errors import ValidationIssue, format_list
from affectnet.io.joined_manifest import JOINED_MANIFEST_PATH, is_same_file
from affectnet.io.manifest import Manifest
from affectnet.io.normalization import normalize_text
from affectnet.runs.notes import Note, NoteCode


@dataclass(frozen=True)
class TargetSource:
    """The columns from which one corpus provides a target.

    Attributes:
        manifest: The corpus's manifest.
        settings: The corpus's settings.
        column: The consensus column. If it is None, the target is the mean or the majority of ``raters``.
        raters: The columns of individual annotations or of vote counts.
    """

    manifest: Manifest
    settings: CorpusSettings
    column: TargetColumn | None
    raters: list[RaterColumn]

    @classmethod
    def from_manifest(
        cls,
        name: str,
        manifest: Manifest,
        settings: CorpusSettings,
        ratings: Manifest | None,
        issues: list[ValidationIssue],
    ) -> Self:
        """Locate the target ``name`` in ``manifest`` and the ``ratings`` table, and report missing columns."""
        rater_names = [rater for rater in settings.raters.get(name, ()) if manifest.require_columns([rater], issues)]
        raters = [RaterColumn.from_manifest(manifest, rater, name) for rater in rater_names]
        if ratings and ratings.has_column(name):
            raters.append(RaterColumn.from_ratings_table(ratings, manifest, name))

        if vote_columns := settings.get_vote_columns(name):
            if raters:
                message = f"{name} has both data.votes and individual raters, so each vote would count twice"
                hint = "remove data.votes, or remove data.raters and data.ratings."
                issues.append(ValidationIssue(manifest.path, None, message, hint))
            raters = read_vote_columns(manifest, name, vote_columns, issues)
            # The votes replace a column of the target's name, unless data.columns maps it explicitly.
            is_mapped = name.casefold() in map(str.casefold, settings.manifest_options.column_mapping)
            has_column = is_mapped and manifest.has_column(name)
        elif raters:
            # In a long-format manifest, the target's column holds the individual ratings.
            is_long_format = ratings is not None and is_same_file(ratings, manifest)
            has_column = not is_long_format and manifest.has_column(name)
        else:
            has_column = manifest.require_columns([name], issues)
        return cls(manifest, settings, TargetColumn(manifest, name, name) if has_column else None, raters)

    @property
    def row_count(self) -> int:
        return len(self.manifest.ids)

    @property
    def columns(self) -> list[TargetColumn]:
        return ([self.column] if self.column else []) + [rater.column for rater in self.raters]

    @property
    def value_columns(self) -> list[TargetColumn]:
        """The columns that determine the target's values."""
        return [self.column] if self.column else self.columns

    def split_labels(self, declared_classes: Sequence[str]) -> Self:
        """Return a source in which each of the raters' cells has one label."""
        if not self.raters:
            return self
        declared_keys = set(map(get_spelling_key, declared_classes))
        cell_keys = {get_spelling_key(cell) for column in self.columns for cell in column.cells.unique()}
        raters = [rater.split_labels(declared_keys | cell_keys, declared_keys) for rater in self.raters]
        return replace(self, raters=raters)


@dataclass(frozen=True)
class TargetValues:
    """One corpus's values of a target.

    Attributes:
        values: Ratings or class indices, with NaN for none, [rows].
        raters: ``Annotations.values_by_rater``. Labels outside the classes have indices after the last class.
        other_labels: Under ``data.other_labels: drop``, each row's excluded label or "", [rows].
        votes: The votes, with other labels last, [rows, classes + 1].
        notes: Notes on how the values were derived.
    """

    values: np.ndarray
    raters: dict[str, np.ndarray] = field(default_factory=dict)
    other_labels: np.ndarray | None = None
    votes: np.ndarray | None = None
    notes: tuple[Note, ...] = ()

    def mask_annotations(self, row_mask: np.ndarray) -> Self:
        """Return a copy without annotations outside ``row_mask``, so that soft labels do not train on those rows."""
        raters = {rater: np.where(row_mask, values, np.nan) for rater, values in self.raters.items()}
        return replace(self, raters=raters, votes=None if self.votes is None else self.votes * row_mask[:, None])

    def select_rows(self, row_mask: np.ndarray) -> Self:
        """Return the values, raters and votes of the rows in ``row_mask``."""
        raters = {rater: values[row_mask] for rater, values in self.raters.items()}
        return type(self)(self.values[row_mask], raters, votes=None if self.votes is None else self.votes[row_mask])


def read_target(
    name: str, sources: Mapping[str, TargetSource], settings: DataSettings, issues: list[ValidationIssue]
) -> tuple[Target, dict[str, TargetValues]]:
    """Read the target ``name`` from the ``sources`` of all corpora.

    Returns:
        The target, and its values by corpus. If it is unreadable, ``issues`` has the cause and all values are NaN.
    """
    kind = _resolve_kind(name, sources, settings.target_kinds[name], issues)
    if kind not in (None, "regression"):
        declared_classes = list(map(str, kind)) if isinstance(kind, list) else []
        sources = {corpus: source.split_labels(declared_classes) for corpus, source in sources.items()}
    columns = [column for source in sources.values() for column in source.columns]
    cell_issues = [issue for column in columns for issue in column.check_structured_cells()]
    issues += cell_issues

    result: tuple[Target, dict[str, TargetValues]] | None
    if kind is None or cell_issues:
        result = None
    elif kind == "regression":
        result = RegressionTarget(name), _read_ratings(name, sources, settings, issues)
    else:
        result = _ClassLabelReader(name, kind, sources, settings.other_labels == "drop", issues).read_target()
    if result is None:
        empty_values = {corpus: TargetValues(np.full(source.row_count, np.nan)) for corpus, source in sources.items()}
        return RegressionTarget(name), empty_values
    target, values_by_corpus = result
    return target, {
        corpus: replace(values, notes=tuple(_iter_vote_notes(target, corpus, sources[corpus], values.values)))
        for corpus, values in values_by_corpus.items()
    }


def concatenate_votes(target: Target, corpus_values: Iterable[TargetValues]) -> np.ndarray:
    """Concatenate the corpora's votes into [rows, classes + 1], with zeros for a corpus that has none."""
    column_count = len(target.classes) + 1
    return np.concatenate(
        [
            np.zeros((len(values.values), column_count), np.float32) if values.votes is None else values.votes
            for values in corpus_values
        ]
    )


def _resolve_kind(
    name: str, sources: Mapping[str, TargetSource], kind: TargetKind, issues: list[ValidationIssue]
) -> TargetKind | None:
    """Return ``kind`` with ``auto`` resolved, or None if the target's columns are missing or ambiguous."""
    rater_issues = [issue for source in sources.values() for issue in _check_rater_columns(name, source, kind)]
    issues += rater_issues
    if rater_issues or not all(source.value_columns for source in sources.values()):
        return None
    if kind != "auto":
        return kind
    return infer_target_kind([column for source in sources.values() for column in source.value_columns], issues)


def _check_rater_columns(name: str, source: TargetSource, kind: TargetKind) -> Iterator[ValidationIssue]:
    """Yield an issue if the columns that ``data.raters`` lists for the target ``name`` hold vote counts."""
    rater_names = source.settings.raters.get(name, [])
    rater_columns = (rater.column for rater in source.raters)
    columns = [column for column in rater_columns if column.name in rater_names and column.table is source.manifest]
    if not columns:
        return
    known_labels = list(map(str, kind)) if isinstance(kind, list) else []
    known_labels += list(source.column.cells.unique()) if source.column else []
    if are_vote_counts(columns, known_labels, may_be_classes=kind != "regression"):
        example = ", ".join(f"CLASS{number}: {column}" for number, column in enumerate(rater_names[:3], start=1))
        yield ValidationIssue(
            source.manifest.path,
            None,
            f"the columns {format_list(rater_names)} in data.raters hold vote counts, not individual raters' {name}",
            f"list each class with its column in data.votes: {{{name}: {{{example}, ...}}}}. If they are raters and "
            f"0 means no rating, set data.missing_values: {{{name}: [0]}}.",
        )


def _iter_vote_notes(target: Target, corpus: str, source: TargetSource, values: np.ndarray) -> Iterator[Note]:
    """Yield notes on how ``data.votes`` determines ``values``, and on any target column that it replaces."""
    name = target.name
    if not source.settings.get_vote_columns(name):
        return
    subject = f"{name} in {corpus}" if corpus else name
    if source.column:
        message = (
            f"{subject} is the column that data.columns maps. data.votes gives only its soft labels and agreement."
        )
        yield Note(message, NoteCode.TARGET_FROM_MAPPED_COLUMN)
    else:
        aggregate = "majority" if target.classes else "mean"
        yield Note(f"{subject} is the {aggregate} of data.votes.", NoteCode.TARGET_FROM_VOTES)
    if not source.column and source.manifest.has_column(name):
        message = f"The column {name!r} of {source.manifest.path} is not used."
        if target.classes:
            has_majority = ~np.isnan(values)
            majority = np.array(list(map(get_spelling_key, target.classes)))[values[has_majority].astype(int)]
            labels = np.array(list(map(get_spelling_key, source.manifest.get_strings(name)[has_majority])), str)
            message += f" It differs from the majority in {(labels != majority).sum()} of {len(labels)} rows."
        message += f" To use it as the label, set data.columns: {{{name}: {name}}}."
        yield Note(message, NoteCode.UNUSED_TARGET_COLUMN)
    if any(rater.has_proportions for rater in source.raters):
        message = f"The votes for {subject} are proportions. Agreement needs the number of raters, and is not measured."
        yield Note(message, NoteCode.VOTE_PROPORTIONS)


def _read_ratings(
    name: str, sources: Mapping[str, TargetSource], settings: DataSettings, issues: list[ValidationIssue]
) -> dict[str, TargetValues]:
    """Read each corpus's ratings on the common scale: ``data.scales``, or else the first corpus's declared scale."""
    scales = {corpus: source.settings.scales.get(name.casefold()) for corpus, source in sources.items()}
    common_scale = settings.corpus_defaults.scales.get(name.casefold()) or next(filter(None, scales.values()), None)
    previous_issue_count = len(issues)
    values_by_corpus = {}
    for corpus, source in sources.items():
        scale = scales[corpus]
        if common_scale and not scale:
            message = f"other corpora declare their scale of {name}, but {corpus} does not"
            hint = f"add scales: {{{name}: [LOW, HIGH]}} to its entry in data.manifest."
            issues.append(ValidationIssue(source.manifest.path, None, message, hint))
        consensus = source.column.read_ratings(issues) if source.column else None
        rater_values = [
            _rescale_ratings(rater.column, rater.column.read_ratings(issues, consensus), scale, common_scale, issues)
            for rater in source.raters
        ]
        values_by_rater, values = {}, np.full(source.row_count, np.nan)
        if rater_values:
            annotations = Annotations(source.raters, rater_values, source.row_count, has_classes=False)
            values_by_rater, values = annotations.values_by_rater, annotations.compute_mean()
        if source.column and consensus is not None:
            values = _rescale_ratings(source.column, consensus, scale, common_scale, issues)
        values_by_corpus[corpus] = TargetValues(values, values_by_rater)
    if len(issues) == previous_issue_count:  # A missing-value code or an out-of-range rating would distort the ranges.
        ratings = {corpus: corpus_values.values for corpus, corpus_values in values_by_corpus.items()}
        issues += find_scale_mismatches(name, ratings, common_scale, settings)
    return values_by_corpus


def _rescale_ratings(
    column: TargetColumn,
    ratings: np.ndarray,
    scale: list[float] | None,
    common_scale: list[float] | None,
    issues: list[ValidationIssue],
) -> np.ndarray:
    """Map the ``ratings`` of ``column`` linearly from ``scale`` to ``common_scale``, and report any outside it."""
    if not scale:
        return ratings
    invalid_rows = np.flatnonzero((ratings < min(scale)) | (ratings > max(scale)))
    if invalid_rows.size:
        message = (
            f"{ratings[invalid_rows[0]]:g} in column {column.name!r} is outside the scale from {scale[0]:g} to "
            f"{scale[1]:g} (affected rows: {invalid_rows.size})"
        )
        hint = "correct the rating, list a missing-value code in data.missing_values, or declare this corpus's scales."
        issues.append(column.table.create_issue(invalid_rows[0], message, hint))
    return mapdomain(ratings, scale, common_scale) if common_scale and scale != common_scale else ratings


class _ClassLabelReader:
    """A reader that encodes the labels of all corpora as indices into one list of classes.

    Args:
        name: The target name.
        kind: The declared classes, or "classification" to infer them from the rows outside the test split.
        sources: The target's source in each corpus.
        drop_other_labels: Whether labels outside the classes are excluded, and not reported.
        issues: The list that validation issues are appended to.
    """

    def __init__(
        self,
        name: str,
        kind: TargetKind,
        sources: Mapping[str, TargetSource],
        drop_other_labels: bool,
        issues: list[ValidationIssue],
    ) -> None:
        self._name = name
        self._sources = sources
        self._drop_other_labels = drop_other_labels
        self._issues = issues
        self._declared_classes = None if isinstance(kind, str) else list(dict.fromkeys(map(str, kind)))
        self._consensus_labels = {
            corpus: source.column.read_labels(kind, issues) for corpus, source in sources.items() if source.column
        }
        self._rater_labels = {
            corpus: [rater.column.read_labels(kind, issues) for rater in source.raters]
            for corpus, source in sources.items()
        }
        self._label_counts = {corpus: self._count_non_test_labels(corpus) for corpus in sources}
        spellings = get_most_common_spellings(sum(self._label_counts.values(), Counter())).values()
        # Numeric labels sort by their length first, so that 10 follows 9.
        inferred_classes = sorted(spellings, key=lambda label: (len(label) if label.isdigit() else 0, label))
        self._classes = self._declared_classes or inferred_classes
        # Labels outside the classes get indices too, by spelling key, because raters can agree on them.
        self._other_indices: dict[str, int] = {}

    def read_target(self) -> tuple[Target, dict[str, TargetValues]] | None:
        """Return the target and its values by corpus, or None if there are fewer than two classes."""
        if len(self._classes) < 2:
            path = next(iter(self._sources.values())).manifest.path
            message = f"column {self._name!r} has fewer than two classes outside the test rows"
            self._issues.append(ValidationIssue(path, None, message, "add training rows of the other classes."))
            return None
        if self._declared_classes is None:
            self._issues += self._check_label_sets()
        target = ClassificationTarget(self._name, tuple(self._classes))
        return target, {corpus: self._read_corpus(corpus) for corpus in self._sources}

    def _count_non_test_labels(self, corpus: str) -> Counter[str]:
        """Count the labels outside the test split, which must not influence the set of classes."""
        source = self._sources[corpus]
        is_non_test = source.manifest.splits != "test"
        if corpus in self._consensus_labels:
            return Counter(filter(None, self._consensus_labels[corpus][is_non_test]))
        rater_labels = zip(source.raters, self._rater_labels[corpus], strict=True)
        labels = np.concatenate([labels[is_non_test[rater.row_indices]] for rater, labels in rater_labels])
        return Counter(filter(None, labels))

    def _check_label_sets(self) -> Iterator[ValidationIssue]:
        """Yield an issue if the corpora's labels differ, because "angry" and "anger" would become two classes."""
        spellings = {
            corpus: get_most_common_spellings(counts) for corpus, counts in self._label_counts.items() if counts
        }
        if len({frozenset(labels) for labels in spellings.values()}) > 1:
            listing = "; ".join(
                f"{name} has {format_list(sorted(labels.values()))}" for name, labels in spellings.items()
            )
            hint = (
                f"list the classes in data.targets: {{{self._name}: [...]}}. Map other spellings to them with "
                f"data.relabel: {{{self._name}: {{OLD: NEW}}}}, and exclude the rest with data.other_labels: drop."
            )
            message = f"the corpora have different labels of {self._name}: {listing}"
            yield ValidationIssue(JOINED_MANIFEST_PATH, None, message, hint)

    def _read_corpus(self, corpus: str) -> TargetValues:
        source, class_count = self._sources[corpus], len(self._classes)
        rater_values = [
            self._encode_labels(corpus, rater.column, labels)
            for rater, labels in zip(source.raters, self._rater_labels[corpus], strict=True)
        ]
        values_by_rater, votes, values = {}, None, np.empty(0)
        if source.column:
            values = self._encode_labels(corpus, source.column, self._consensus_labels[corpus])
        if source.raters:
            annotations = Annotations(source.raters, rater_values, source.row_count, has_classes=True)
            values_by_rater, votes = annotations.values_by_rater, annotations.count_votes(class_count)
            if not source.column:
                values = annotations.compute_majority()

        is_other, other_labels = values >= class_count, None
        if self._drop_other_labels:
            label_by_index = np.array([""] * class_count + list(self._other_indices), object)
            other_labels = label_by_index[np.where(is_other, values, 0).astype(int)]
            self._issues += self._check_dropped_labels(source.manifest, values, set(other_labels) - {""})
        return TargetValues(np.where(is_other, np.nan, values), values_by_rater, other_labels, votes)

    def _encode_labels(self, corpus: str, column: TargetColumn, labels: np.ndarray) -> np.ndarray:
        """Return the indices of ``labels`` as floats, with NaN for "", and report unknown labels."""
        class_count = len(self._classes)
        index_by_class = {normalize_text(label): index for index, label in enumerate(self._classes)}
        index_by_key = {get_spelling_key(label): index for label, index in reversed(index_by_class.items())}
        index_by_label: dict[str, float] = {"": np.nan}
        for label in pd.unique(labels[labels != ""]):
            key = get_spelling_key(label)
            index = index_by_class.get(label, index_by_key.get(key))
            if index is None:
                index = self._other_indices.setdefault(key, class_count + len(self._other_indices))
            index_by_label[label] = index
        values = pd.Series(labels, dtype=object).map(index_by_label).to_numpy(float)

        # Without declared classes, two spellings in one corpus are reported, because "a" and "A" may be two grades.
        spellings = {} if self._declared_classes else get_most_common_spellings(self._label_counts[corpus])
        rare_spellings = [label for label in index_by_label if spellings.get(get_spelling_key(label), label) != label]
        is_unknown = np.isin(labels, rare_spellings) | ((values >= class_count) & (not self._drop_other_labels))
        self._issues += column.report_unknown_labels(labels, is_unknown, self._classes)
        return values

    def _check_dropped_labels(
        self, manifest: Manifest, values: np.ndarray, dropped_labels: set[str]
    ) -> Iterator[ValidationIssue]:
        """Yield an issue for each dropped label that shares its first three letters with a class that has no rows."""
        for index, label in enumerate(self._classes):
            if len(label) < 3 or index in values:
                continue
            for dropped_label in sorted(dropped_labels):
                if dropped_label[:3] == get_spelling_key(label)[:3]:
                    message = (
                        f"no row has the class {label!r}, and the similar label {dropped_label!r} would be dropped"
                    )
                    hint = f"set data.relabel: {{{self._name}: {{{dropped_label}: {label}}}}}, or else map it to null."
                    yield ValidationIssue(manifest.path, None, message, hint)
