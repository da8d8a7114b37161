"""Validation of a corpus and its folds, before any feature is extracted."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from affectnet.data.centering import summarize_centering
from affectnet.data.leakage.training_overlap import TrainingOverlap
from affectnet.data.loading import load_corpus
from affectnet.data.settings import DataSettings
from affectnet.data.spec import CheckpointMetadata, TrainingSet
from affectnet.data.splits.folds import Fold, Splits, subsample_training_speakers
from affectnet.data.splits.splitter import FoldSplitter, check_folds, resolve_seed_count
from affectnet.data.splits.transfer import read_domains
from affectnet.data.stacked_batches import compute_training_steps
from affectnet.errors import InputError, raise_for_issues
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.features.pipeline.pipeline import Pipeline
from affectnet.io.cache import Cache, digest_json
from affectnet.io.manifest import CORPUS, Manifest
from affectnet.runs.notes import Note, limit_notes

log = logging.getLogger(__name__)

# The minimum number of training rows for each value of data.batch_size: auto. Larger batches are faster, and as
# accurate as long as an epoch has 16 steps.
AUTO_BATCH_SIZES = {32: 0, 64: 1024, 128: 2048}


class ValidatedCorpus:
    """A corpus that has passed all checks, with its folds and its feature pipeline.

    Args:
        settings: The data settings.
        stage: "fit", "validate", "test", "predict" or "extract". The last two need no targets, and have no ``splits``,
            ``splitter`` or ``batch_size``.
        checkpoint: The metadata of a trained model, whose targets, preprocessing and folds replace the settings'.
        transfer_column: The column over which a cross-corpus study runs, if this is one.

    Raises:
        InputError: If the user's files, the folds or the name of a pretrained model are invalid.
    """

    splitter: FoldSplitter
    splits: Splits
    batch_size: int

    def __init__(
        self,
        settings: DataSettings,
        stage: str = "fit",
        checkpoint: CheckpointMetadata | None = None,
        transfer_column: str = "",
    ) -> None:
        self.stage, self.checkpoint, self.transfer_column = stage, checkpoint, transfer_column
        self.settings = settings = _apply_checkpoint(settings, checkpoint, stage) if checkpoint else settings
        self.notes: list[Note | str] = []
        self._transfer_sets: dict[TrainingSet, ValidatedCorpus] = {}
        settings.require_operations()
        if stage != "extract" and not (settings.features and (settings.targets or self.is_prediction_only)):
            raise InputError("data.targets and data.features each need at least one entry.")

        self.cache = Cache(settings.cache_dir)
        self.corpus, issues = load_corpus(settings, self.cache, test_rows_only=stage == "test")
        raise_for_issues(issues)
        notes = list(self.corpus.notes)
        if settings.center and self.corpus.targets:
            notes += summarize_centering(self.corpus, settings.center)
        self.add_notes(*notes)

        splits_by_set = {} if stage in {"predict", "extract"} else self._create_splits()
        # By column, the values that get separate scores. In a cross-corpus study, its column acts as the corpus.
        self.subset_columns: dict[str, np.ndarray] = (
            {CORPUS: read_domains(self.manifest, transfer_column)}
            if transfer_column
            else self.manifest.breakdown_columns
        )
        self.pipeline = Pipeline(self.pipeline_config, self.manifest, self.corpus.inputs, self.cache, self.add_notes)
        if transfer_column:
            self._transfer_sets = {name: self._copy_with_splits(splits) for name, splits in splits_by_set.items()}

    @property
    def manifest(self) -> Manifest:
        return self.corpus.manifest

    @property
    def pipeline_config(self) -> PipelineConfig:
        return self.settings.model_pipeline_config

    @property
    def is_prediction_only(self) -> bool:
        return self.stage == "predict"

    @property
    def training_sets(self) -> "dict[TrainingSet, ValidatedCorpus]":
        """A view with the folds of each training set of a cross-corpus study. Other runs have only this corpus."""
        return self._transfer_sets or {TrainingSet(): self}

    @property
    def test_rows(self) -> np.ndarray:
        """The rows that any fold of any training set is tested on."""
        folds = [fold for training_set in self.training_sets.values() for fold in training_set.splits.folds]
        return np.unique(np.concatenate([fold.test for fold in folds]))

    @property
    def seed_count(self) -> int:
        """The number of models for each fold."""
        return self._get_seed_count(self.splits)

    def add_notes(self, *notes: Note | str) -> None:
        """Log ``notes``, and record them for the run's provenance."""
        self.notes += notes
        for message in limit_notes(notes):
            log.info(message)

    def add_new_notes(self, notes: Iterable[Note | str]) -> None:
        """Add those of ``notes`` that have not been recorded."""
        self.add_notes(*(note for note in notes if note not in self.notes))

    def require_test_rows(self, command: str) -> None:
        """Raise an ``InputError`` that names ``command`` if no fold has test rows."""
        if not self.splits.has_test:
            raise InputError(
                f"{command} needs test rows, and {self.manifest.path} has none. To test on its dev rows and validate "
                "on a part of its train rows, set data.relabel to {split: {dev: test}}, using its name for dev."
            )

    def get_batch_size_and_steps(self, target: str) -> tuple[int, int]:
        """Return the training batch size and the steps per epoch for ``target``, which all its models share.

        The steps do not shrink with ``data.train_fraction``, so that a learning curve varies only the amount of data.
        """

        def count_training_rows(folds: Iterable[Fold]) -> list[int]:
            row_sets = (rows for fold in folds for rows in fold.get_training_sets())
            return [len(self.corpus.select_labeled_rows(rows, target, soft=True)) for rows in row_sets]

        full_folds = (replace(fold, training_subsets=None) for fold in self.splits.folds)
        batch_size, step_count = compute_training_steps(count_training_rows(full_folds), self.batch_size)
        batch_size, _ = compute_training_steps(count_training_rows(self.splits.folds), batch_size)
        return batch_size, step_count

    def compute_fingerprint(self, rows: np.ndarray | None = None) -> str:
        """Digest the targets and inputs of ``rows``, or of all rows. The features must have been extracted."""
        rows = np.arange(len(self.manifest.ids)) if rows is None else rows
        return digest_json([self.corpus.compute_fingerprint(rows), self.pipeline.compute_fingerprint(rows)])

    def _create_splits(self) -> dict[TrainingSet, Splits]:
        """Create and check the folds of each training set. ``splits`` becomes the first set's, which test every row."""
        checkpoint = self.checkpoint
        self.splitter = FoldSplitter(self.corpus, self.settings, self.cache, checkpoint.spec if checkpoint else None)
        if checkpoint and self.stage == "test" and "test" in self.manifest.splits:
            splits_by_set = {TrainingSet(): self._create_test_splits(checkpoint)}
        else:
            # A cross-corpus study ignores the manifest's partitions.
            raise_for_issues(self.splitter.find_leakage(check_partitions=not self.transfer_column))
            if self.transfer_column:
                splits_by_set = self.splitter.create_transfer_splits(self.transfer_column)
            else:
                splits_by_set = {TrainingSet(): self.splitter.create_splits()}
            splits_by_set = {
                name: subsample_training_speakers(splits, self.corpus, self.settings.train_fraction)
                for name, splits in splits_by_set.items()
            }
        self._set_splits(next(iter(splits_by_set.values())))
        self.add_notes(*self.splits.notes)
        self._check_splits(splits_by_set)
        return splits_by_set

    def _create_test_splits(self, checkpoint: CheckpointMetadata) -> Splits:
        """Return folds in which every model of ``checkpoint`` scores all rows, after checking those for leakage."""
        is_same_manifest = self.settings.manifest_digest == checkpoint.manifest_digest
        digests = checkpoint.spec.training_digests
        overlap = TrainingOverlap(self.corpus, self.splitter.duplicates, digests, is_same_manifest)
        if not self.settings.allow_shared_audio:
            raise_for_issues(issue for _, issue in overlap.find_leakage())
        all_rows, no_rows = np.arange(len(self.manifest.ids)), np.arange(0)
        fold_numbers = dict.fromkeys(fold_seed.fold for fold_seed in checkpoint.spec.fold_seeds)
        folds = [Fold(number, no_rows, [no_rows], all_rows) for number in fold_numbers]
        notes, speaker_note = overlap.summarize()
        return Splits(folds, notes, speaker_note, checkpoint.spec.split_fingerprint)

    def _check_splits(self, splits_by_set: dict[TrainingSet, Splits]) -> None:
        issues = []
        for training_set, splits in splits_by_set.items():
            training_corpora = " than ".join(filter(None, training_set))  # As in "others than emodb".
            suffix = f", when training on {training_corpora}" if training_corpora else ""
            for issue in check_folds(self.corpus, splits, self.settings.target_kinds, self._get_seed_count(splits)):
                issues.append(replace(issue, message=issue.message + suffix))
        raise_for_issues(issues)
        if self.stage == "test":
            self.require_test_rows("test")
        if self.checkpoint and self.checkpoint.spec.split_fingerprint != self.splits.fingerprint:
            raise InputError(
                f"The folds of {self.manifest.path} differ from those that the checkpoint was trained on. Use the "
                "config.yaml and the manifest of its run. To score other rows with 'test', set their split to test."
            )

    def _get_seed_count(self, splits: Splits) -> int:
        if self.checkpoint:
            return self.checkpoint.spec.fold_seeds[-1].repeat + 1
        return resolve_seed_count(self.settings, splits)

    def _set_splits(self, splits: Splits) -> None:
        """Set ``splits`` and the batch size that follows from them."""
        self.splits = splits
        if self.settings.batch_size == "auto":
            row_count = max(len(fold.development) - len(fold.validation_sets[0]) for fold in splits.folds)
            self.batch_size = max(size for size, min_rows in AUTO_BATCH_SIZES.items() if row_count >= min_rows)
        else:
            self.batch_size = self.settings.batch_size

    def _copy_with_splits(self, splits: Splits) -> Self:
        """Return a view on one training set, which shares the corpus, the pipeline and the notes."""
        view = copy.copy(self)
        view.transfer_column = ""
        view._set_splits(splits)
        return view


def _apply_checkpoint(settings: DataSettings, checkpoint: CheckpointMetadata, stage: str) -> DataSettings:
    """Return ``settings`` with the targets, the audio preprocessing and the centring of ``checkpoint``."""
    targets: dict[str, Any] = {target.name: target.declaration for target in checkpoint.spec.targets}
    return replace(
        settings,
        **checkpoint.preprocessing.to_dict(),
        center=checkpoint.centering.by if checkpoint.centering else None,
        targets=[] if stage == "predict" else targets,
        soft_labels=settings.soft_labels and stage != "test",
    )


def uses_within_speaker_training(validated: ValidatedCorpus, target: str) -> bool:
    """Resolve ``data.within_speakers`` for ``target``. ``auto`` applies only to classes from several corpora."""
    manifest, setting = validated.manifest, validated.settings.within_speakers
    if manifest.speakers is None:
        return False
    if setting != "auto":
        return bool(setting)
    is_categorical = any(candidate.name == target and candidate.classes for candidate in validated.corpus.targets)
    return is_categorical and len(set(manifest.corpora[validated.splits.development])) > 1
