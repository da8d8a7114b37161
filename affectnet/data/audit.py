"""The data quality checks of ``affectnet check``, which need no model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from affectnet.data.centering import find_confounded_targets
from affectnet.data.loading import load_corpus
from affectnet.data.settings import LEAVE_ONE_SPEAKER_OUT, DataSettings
from affectnet.data.splits.folds import Splits
from affectnet.data.splits.groups import sort_naturally
from affectnet.data.splits.splitter import FoldSplitter, check_folds, resolve_seed_count
from affectnet.data.targets import Target
from affectnet.errors import DataError, InputError, ValidationIssue, format_list
from affectnet.io.audio.clips import Clip
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.cache import Cache
from affectnet.io.manifest import CORPUS
from affectnet.runs.notes import NoteCode, has_code
from affectnet.runtime.progress import create_progress_bar

SILENCE_THRESHOLD = 10 ** (-60 / 20)
CLIPPING_THRESHOLD = 0.985  # The maximum of 8-bit audio is 127/128.
# Peak-normalised audio reaches full scale in only a few samples.
MAX_CLIPPED_FRACTION = 0.001
MIN_CLIP_SECONDS = 0.1
# A clip is suspiciously long if it exceeds this multiple of both the median duration and 1 s.
MAX_DURATION_RATIO = 10
# The rows of a rating's count table that hold ratings, with their aggregations.
RATING_RANGE_ROWS = {"lowest rating": "min", "highest rating": "max"}


class CorpusAudit:
    """The result of all checks of a corpus.

    Attributes:
        errors: The issues that stop a run or leak test data.
        warnings: The issues that do neither.
        notes: The notes that a run would print.
        limitations: A summary of the notes that limit the meaning of a run's scores.
    """

    def __init__(self, settings: DataSettings) -> None:
        settings.require_operations()
        cache = Cache(settings.cache_dir)
        self._settings, self._is_loso = settings, settings.folds == LEAVE_ONE_SPEAKER_OUT
        self.corpus, self.errors = load_corpus(settings, cache)
        self._manifest = self.corpus.manifest
        self._splitter = FoldSplitter(self.corpus, settings, cache)
        splits = self._create_splits() if settings.targets else None
        self._partitions = self._get_partitions(splits)
        self.notes = [*self.corpus.notes, *(splits.notes if splits else [])]
        self.limitations = list(self._list_limitations(splits))
        self.errors += self._splitter.find_leakage()
        self.warnings = [
            *self._check_waveforms(),
            *self._check_durations(),
            *self._check_label_conflicts(),
            *self._check_empty_texts(),
            *self._check_speaker_overlap(),
            *self._check_class_labels(),
            *self._check_confounds(),
        ]

    def compute_count_tables(self) -> dict[str, pd.DataFrame]:
        """Count the rows, seconds, speakers and labels of each partition, of each corpus or test set, and in total.

        Returns:
            The table of each target by name, and that of the rows, seconds and speakers under the name "".
        """
        all_rows = np.ones(len(self._partitions), bool)
        masks = self._get_partition_masks() | self._get_subset_masks() | {"all": all_rows}

        def sum_by_mask(values: np.ndarray) -> list[float]:
            return [values[mask].sum() for mask in masks.values()]

        totals = {"rows": sum_by_mask(all_rows.astype(float))}
        for name, column in self.corpus.inputs.columns.items():
            if column.kind == "audio":
                seconds = [item.sample_count / SAMPLE_RATE if isinstance(item, Clip) else 0 for item in column.items]
                totals[f"seconds of {name}"] = sum_by_mask(np.array(seconds))
        if (speakers := self._manifest.speakers) is not None:
            totals["speakers"] = [len(set(speakers[mask]) - {""}) for mask in masks.values()]
        tables = {"": totals}
        for target in self.corpus.targets:
            values = self.corpus.values[target.name]
            if target.classes:
                table = {label: sum_by_mask(values == index) for index, label in enumerate(target.classes)}
            else:
                table = {"rated": sum_by_mask(~np.isnan(values))}
                for name, aggregation in RATING_RANGE_ROWS.items():
                    table[name] = [pd.Series(values[mask]).agg(aggregation) for mask in masks.values()]
            tables[target.name] = table
        return {name: pd.DataFrame.from_dict(table, "index", columns=list(masks)) for name, table in tables.items()}

    def _create_splits(self) -> Splits | None:
        """Create and check the folds, and append any failure to ``errors`` instead of raising it."""
        path = self._manifest.path
        try:
            splits = self._splitter.create_splits()
        except DataError as error:
            self.errors += error.problems
            return None
        except InputError as error:
            self.errors.append(ValidationIssue(path, None, str(error).removeprefix(f"{path}: "), "change the split."))
            return None
        values = self.corpus.values
        readable_targets = tuple(target for target in self.corpus.targets if not np.isnan(values[target.name]).all())
        seed_count = resolve_seed_count(self._settings, splits)
        corpus = replace(self.corpus, targets=readable_targets)
        self.errors += check_folds(corpus, splits, self._settings.target_kinds, seed_count)
        return splits

    def _get_partitions(self, splits: Splits | None) -> np.ndarray:
        """Return the name of each row's partition. A leave-one-speaker-out fold is named after its speakers."""
        if splits is None:
            return self._manifest.splits
        partitions = splits.get_partitions(self._manifest)
        if self._is_loso:
            speakers = self._manifest.get_strings("speaker").str.lower()
            for fold in splits.folds:
                partitions[fold.test] = " + ".join(pd.unique(speakers.iloc[fold.test]))
        return partitions

    def _get_partition_masks(self) -> dict[str, np.ndarray]:
        names = set(self._partitions) - {""}
        sorted_names = [name for name in ("train", "dev", "test") if name in names] or sort_naturally(names)
        return {name: self._partitions == name for name in sorted_names}

    def _get_subset_masks(self) -> dict[str, np.ndarray]:
        """Return the row mask of each corpus and of each named test set."""
        reserved_names = {*self._get_partition_masks(), "all"}
        return {
            f"{name} ({column})" if name in reserved_names else name: values == name
            for column, values in self._manifest.breakdown_columns.items()
            for name in filter(None, pd.unique(values))
        }

    def _list_limitations(self, splits: Splits | None) -> Iterator[str]:
        if has_code(self.notes, NoteCode.SKIPPED_ROW):
            yield "some rows are skipped"
        if splits is None:
            yield "labels and splits were not checked"
        elif not splits.has_test:
            yield "there will be no test score"
        else:
            if has_code(self.notes, NoteCode.SHARED_AUDIO):
                yield "test rows repeat training rows"
            if not has_code(self.notes, NoteCode.SPEAKER_INDEPENDENT):
                yield "the scores cannot be reported as speaker-independent"

    def _check_waveforms(self) -> Iterator[ValidationIssue]:
        """Yield the clips that are silent, clipped or too short."""
        manifest, clips = self._manifest, self.corpus.inputs.clips
        with create_progress_bar("Measuring levels", len(clips), "row") as progress_bar:
            for row, clip in sorted(clips, key=lambda pair: pair[1].sort_key):
                amplitudes, file_name = np.abs(clip.load()), clip.recording.path.name
                clipped_fraction = (amplitudes >= CLIPPING_THRESHOLD).mean()
                if amplitudes.max() < SILENCE_THRESHOLD:
                    yield manifest.create_issue(row, f"{file_name} is silent", "check the recording and its times.")
                elif clipped_fraction > MAX_CLIPPED_FRACTION:
                    message = f"{file_name} is clipped: {clipped_fraction:.1%} of its samples are at full scale"
                    yield manifest.create_issue(row, message, "use a copy that was not amplified, if there is one.")
                seconds = clip.sample_count / SAMPLE_RATE
                if seconds < MIN_CLIP_SECONDS:
                    message = f"the clip from {file_name} lasts only {seconds * 1000:.0f} ms"
                    yield manifest.create_issue(row, message, "check its times, which are in seconds.")
                progress_bar.update()

    def _check_durations(self) -> Iterator[ValidationIssue]:
        """Yield the clips that are far longer than the median, longest first."""
        clips = self.corpus.inputs.clips
        median_seconds = np.median([clip.sample_count for _, clip in clips] or [0]) / SAMPLE_RATE
        hint = "check that the label applies to all of it, or specify its start and end."
        for row, clip in sorted(clips, key=lambda pair: -pair[1].sample_count):
            seconds, file_name = clip.sample_count / SAMPLE_RATE, clip.recording.path.name
            if seconds > MAX_DURATION_RATIO * max(median_seconds, 1):
                message = f"the clip from {file_name} lasts {seconds:.0f} s, and the median clip {median_seconds:.1f} s"
                yield self._manifest.create_issue(row, message, hint)

    def _check_label_conflicts(self) -> Iterator[ValidationIssue]:
        manifest = self._manifest
        hint = "keep one row, or check their paths and times. If each row is one rater's annotation, average them."
        for row, other_row, target_name in self._splitter.find_label_conflicts():
            location = f"{manifest.format_row_location(other_row)} (id {manifest.local_ids[other_row]!r})"
            yield manifest.create_issue(row, f"it has the same audio as {location}, but another {target_name}", hint)

    def _check_empty_texts(self) -> Iterator[ValidationIssue]:
        hint = "add the transcript, if the clip contains words."
        for name, column in self.corpus.inputs.columns.items():
            for row, item in enumerate(column.items):
                if column.kind == "text" and not item:
                    yield self._manifest.create_issue(row, f"empty text in column {name!r}", hint)

    def _check_speaker_overlap(self) -> Iterator[ValidationIssue]:
        if self._manifest.speakers is None:
            return
        pairs = pd.DataFrame({"speaker": self._manifest.speakers, "partition": self._partitions})
        pairs = pairs.query("speaker != '' and partition != ''").drop_duplicates()
        overlapping = pairs[pairs.duplicated("speaker", keep=False)]
        hint = "keep each speaker in one partition, for speaker-independent scores."
        for speaker, partitions in overlapping.groupby("speaker", sort=False)["partition"]:
            message = f"speaker {speaker!r} is in {format_list(partitions, ' and ')}"
            yield ValidationIssue(self._manifest.path, None, message, hint)

    def _check_class_labels(self) -> Iterator[ValidationIssue]:
        """Yield the classes that a partition or corpus lacks, and the labels with surrounding whitespace."""
        manifest = self._manifest
        for target in self.corpus.targets:
            if not target.classes:
                continue
            if not self._is_loso:
                hint = "add rows of that class, or use another split."
                yield from self._find_absent_classes(target, self._get_partition_masks(), hint)
            hint = "if it has another name there, map that with data.relabel."
            yield from self._find_absent_classes(target, self._get_subset_masks(), hint)
            if not manifest.has_column(target.name):
                continue
            for row, cell in enumerate(manifest.frame[manifest.find_column(target.name)].tolist()):
                if isinstance(cell, str) and cell.strip() not in {cell, ""}:
                    message = f"the label {cell!r} has surrounding spaces, and is read as {cell.strip()!r}"
                    yield manifest.create_issue(row, message, "remove the spaces, as other programs keep them.")

    def _find_absent_classes(
        self, target: Target, masks: dict[str, np.ndarray], hint: str
    ) -> Iterator[ValidationIssue]:
        for name, mask in masks.items():
            present_indices = set(self.corpus.values[target.name][mask])
            for index, label in enumerate(target.classes):
                if index not in present_indices:
                    message = f"class {label!r} of {target.name} is absent from {name}"
                    yield ValidationIssue(self._manifest.path, None, message, hint)

    def _check_confounds(self) -> Iterator[ValidationIssue]:
        """Yield the targets that are confounded with the speaker or the corpus."""
        for by in ("speaker", CORPUS):
            action = "Remove data.center" if self._settings.center == by else f"Do not set data.center to {by}"
            hint = f"a model may learn the {by} instead. {action}, as it would remove the target's variance."
            for message in find_confounded_targets(self.corpus, by):
                yield ValidationIssue(self._manifest.path, None, message, hint)
