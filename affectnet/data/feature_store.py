"""The extracted features of a validated corpus, with their training statistics and stacked datasets."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from affectnet.data.augmentation import Augmentation, AugmentedClip
from affectnet.data.centering import (
    PRIOR_ROW_COUNT,
    GroupStatistics,
    assign_centering_groups,
    compute_group_offsets,
    encode_groups,
    get_group_names,
)
from affectnet.data.labels.scales import require_no_end_codes
from affectnet.data.leakage.training_overlap import compute_training_digests
from affectnet.data.scaling import FeatureStatistics, TrainingStatistics, compute_layer_weights, sample_rows
from affectnet.data.sequences.sources import SequenceSource
from affectnet.data.sources import BatchIndexer, FeatureFetcher, FeatureSource, OnTheFlyFeatures, PrecomputedFeatures
from affectnet.data.spec import (
    CenteringStatistics,
    EnsembleSpec,
    FeatureSlice,
    FoldSeed,
    ModelGroup,
    TrainingSet,
)
from affectnet.data.stacked_batches import (
    PADDING_INDEX,
    SpeakerMeanFetcher,
    SplitDataset,
    StackedBatchLoader,
    compute_evaluation_steps,
)
from affectnet.data.validation import ValidatedCorpus, uses_within_speaker_training
from affectnet.errors import InputError
from affectnet.features.base import FeatureValues
from affectnet.features.pipeline.config import serialize_components
from affectnet.features.pipeline.extraction import FeatureSet
from affectnet.features.pipeline.inputs import InputColumn, PipelineInputs
from affectnet.features.pipeline.pipeline import Pipeline
from affectnet.features.pipeline.transcription import LanguageAssignment
from affectnet.io.audio.clips import Clip
from affectnet.io.cache import digest_json
from affectnet.io.manifest import CORPUS
from affectnet.io.tables.table import digest_table
from affectnet.runs.migrations import recover_batch_size
from affectnet.runs.schemas import AUDIO_PREPROCESSING_KEY, MANIFEST_OPTIONS_KEY, PIPELINE_KEY

# If this fraction of the training clips has no speech, as in a corpus of laughs, the model also scores such clips.
MAX_NON_SPEECH_FRACTION = 0.25
# The quantiles of a short, a typical and a long training clip.
CLIP_DURATION_QUANTILES = (0.05, 0.5, 0.95)


class FeatureStore:
    """The feature matrix of a corpus, and the spec of the ensemble that trains on it.

    The constructor extracts what the cache lacks. Extraction is sharded, so all ranks must call it together.

    Args:
        validated_corpus: The corpus, its folds and its pipeline.
        seed: The global seed. That of the corpus's checkpoint takes precedence.
        device: The device for extraction and training.

    Attributes:
        source: The feature matrix. The rows of augmented copies follow the manifest rows.
        copy_indices: The rows [manifest rows, copies] of ``source`` that hold each training row's augmented copies.
        pipeline: The pipeline of the manifest rows.
        sequence_sources: The sequences that end-to-end models have loaded from ``pipeline``, by their settings.
        spec: The ensemble, with one model group for each target.
    """

    def __init__(self, validated_corpus: ValidatedCorpus, seed: int, device: torch.device) -> None:
        self.validated_corpus, self._device = validated_corpus, device
        settings, pipeline = validated_corpus.settings, validated_corpus.pipeline
        checkpoint_spec = validated_corpus.checkpoint.spec if validated_corpus.checkpoint else None
        self.seed = checkpoint_spec.fold_seeds[0].seed if checkpoint_spec else seed
        if checkpoint_spec:
            feature_set = pipeline.prepare_features(device, checkpoint_spec.features)
        else:
            feature_set = pipeline.prepare_features(device, (), validated_corpus.splits.development)

        row_count = len(validated_corpus.manifest.ids)
        # For each row of the feature matrix, the manifest row that it is or that it is a copy of.
        self._manifest_rows = np.arange(row_count)
        self.copy_indices = np.empty((row_count, 0), int)
        self.pipeline = pipeline
        self.sequence_sources: dict[Hashable, SequenceSource] = {}
        self._uncentered_source: FeatureSource
        if settings.on_the_fly:
            self._uncentered_source = OnTheFlyFeatures(feature_set, settings.augment, self.seed, device)
        else:
            copies = self._add_augmented_copies(feature_set)
            self._uncentered_source = PrecomputedFeatures(feature_set, row_count, device, copies)
            if not checkpoint_spec:
                require_no_end_codes(validated_corpus.corpus, settings, self._uncentered_source.read_rows)
        self.source = self._center_features(self._uncentered_source, self._manifest_rows)

        if checkpoint_spec and validated_corpus.is_prediction_only:
            self.spec = replace(checkpoint_spec, features=self.source.shapes)
        else:
            self.spec = self._create_spec()
        self._statistics: FeatureStatistics | None = None
        self._fetchers: dict[ModelGroup, FeatureFetcher] = {}
        self._layer_weights: dict[Hashable, Tensor] = {}

    def _add_augmented_copies(self, feature_set: FeatureSet) -> tuple[FeatureSet, int] | None:
        """Append rows for the copies of all training rows, and return the features of the copies and their number."""
        validated, augmentation = self.validated_corpus, self.validated_corpus.settings.augment
        if not augmentation.copies or (validated.checkpoint and validated.stage != "fit"):
            return None
        if not validated.corpus.inputs.clips:
            raise InputError("data.augment transforms audio, but no feature reads audio. Remove data.augment.")
        folds = [fold for training_set in validated.training_sets.values() for fold in training_set.splits.folds]
        training_rows = reduce(np.union1d, (rows for fold in folds for rows in fold.get_training_sets()))
        original_rows, row_count = training_rows.repeat(augmentation.copies), len(self._manifest_rows)
        self.copy_indices = np.full((row_count, augmentation.copies), PADDING_INDEX)
        self.copy_indices[training_rows] = row_count + np.arange(len(original_rows)).reshape(len(training_rows), -1)
        self._manifest_rows = np.concatenate([self._manifest_rows, original_rows])
        copy_numbers = np.tile(range(augmentation.copies), len(training_rows))
        _, copy_features = self._prepare_augmented_features(feature_set, original_rows, augmentation, copy_numbers)
        return copy_features, len(original_rows)

    def _prepare_augmented_features(
        self, feature_set: FeatureSet, rows: np.ndarray, augmentation: Augmentation, copy_numbers: np.ndarray
    ) -> tuple[Pipeline, FeatureSet]:
        """Return a pipeline for augmented audio, with the same steps and cache, and its counterpart of ``feature_set``.

        Args:
            feature_set: The features of the original rows.
            rows: The manifest row of each copy.
            augmentation: The transforms. Inputs other than audio are unchanged.
            copy_numbers: The index of each copy among the copies of its row.
        """
        validated, inputs = self.validated_corpus, self.validated_corpus.corpus.inputs

        def augment_column(column: InputColumn) -> InputColumn:
            pairs = zip((column.items[row] for row in rows), copy_numbers.tolist(), strict=True)
            items = [
                AugmentedClip(item, augmentation, number) if isinstance(item, Clip) else item for item, number in pairs
            ]
            return replace(column, items=items)

        columns = {name: augment_column(column) for name, column in inputs.columns.items()}
        tables = {name: table.iloc[rows] for name, table in inputs.tables.items()}
        # The context of a copy consists of the copies of the earlier turns that have the same number.
        turns = inputs.turns and inputs.turns.select_rows(rows, copy_numbers)
        manifest = replace(validated.manifest, frame=validated.manifest.frame.iloc[rows])
        # A copy inherits the language of its original, which noise could make undetectable.
        languages = {
            name: [LanguageAssignment(step.get_assignments(self._device)[row].language) for row in rows]
            for name, step in validated.pipeline.transcriptions.items()
        }
        pipeline = Pipeline(
            validated.pipeline_config,
            manifest,
            PipelineInputs(columns, tables, [], turns),
            validated.cache,
            lambda note: None,
            languages,
        )
        shapes = [feature.shape for feature in feature_set.values() if isinstance(feature, FeatureValues)]
        # Training copies have a wider distribution than their originals, so they get separate outlier limits.
        training_rows = np.arange(len(rows)) if augmentation.copies else None
        return pipeline, pipeline.prepare_features(self._device, shapes, training_rows)

    def _center_features(self, source: FeatureSource, manifest_rows: np.ndarray) -> FeatureSource:
        """Apply ``data.center`` to ``source``, whose rows stand for ``manifest_rows``."""
        validated = self.validated_corpus
        if not validated.settings.center:
            return source
        row_count, is_training = len(validated.manifest.ids), None
        if not validated.is_prediction_only:
            is_training = np.isin(np.arange(row_count), validated.splits.development)
        default_corpora = validated.subset_columns.get(CORPUS)
        groups = assign_centering_groups(validated.manifest, validated.settings.center, is_training, default_corpora)
        batches = source.iterate_batches(row_count)
        if stored := validated.checkpoint and validated.checkpoint.centering:
            offsets = compute_group_offsets(batches, groups, stored.robust_columns, torch.tensor(stored.mean))
        else:
            offsets = compute_group_offsets(batches, groups, source.robust_columns, is_training=is_training)
        return source.apply_offsets(replace(offsets, group_indices=groups[manifest_rows]))

    def _create_spec(self) -> EnsembleSpec:
        validated = self.validated_corpus
        splits, duplicates = validated.splits, validated.splitter.duplicates
        compute_fingerprint = partial(
            _compute_training_fingerprint, validated, validated.compute_fingerprint(splits.development)
        )
        if validated.checkpoint and validated.settings.batch_size == "auto":
            stored_fingerprint = validated.checkpoint.spec.training_fingerprint
            validated.batch_size = recover_batch_size(stored_fingerprint, compute_fingerprint, validated.batch_size)
        repeats = range(validated.seed_count)
        shapes = self.source.shapes
        if validated.checkpoint:
            shapes = validated.checkpoint.recover_fingerprints(shapes, validated.pipeline_config)
        spec = EnsembleSpec(
            features=shapes,
            targets=validated.corpus.targets,
            fold_seeds=tuple(FoldSeed(self.seed, fold.number, repeat) for fold in splits.folds for repeat in repeats),
            model_groups=(),
            split_fingerprint=splits.fingerprint,
            training_fingerprint=compute_fingerprint(validated.batch_size),
            training_digests=compute_training_digests(validated.corpus, duplicates, splits.development),
            custom_code_digests=validated.pipeline.get_custom_code_hashes(),
            groups_duplicates=validated.splitter.groups_duplicates,
            detects_near_duplicates=duplicates.detects_near_duplicates,
        )
        models = [spec.create_model_spec(target.name, validated.settings.input_features) for target in spec.targets]
        for model in models:
            if not model.features:
                raise InputError(f"The only input for {model.target!r} is that target itself. Add to data.features.")
        return replace(spec, model_groups=tuple((model,) for model in models))

    @cached_property
    def description(self) -> dict[str, Any]:
        """The data description of a checkpoint, from which ``predict`` recreates the features. Its keys are stored."""
        validated, pipeline, settings = (
            self.validated_corpus,
            self.validated_corpus.pipeline,
            self.validated_corpus.settings,
        )
        training_rows = set(validated.splits.development.tolist())

        def get_durations(include_pauses: bool) -> list[float]:
            durations = pipeline.iterate_speech_durations(self._device, include_pauses)
            return [seconds for row, seconds in durations if row in training_rows]

        clip_seconds, speech_seconds = get_durations(include_pauses=True), get_durations(include_pauses=False)
        non_speech_count = len(training_rows.intersection(pipeline.find_rows_without_speech(self._device)))
        preprocessing, offsets = validated.pipeline_config.audio_preprocessing, self.source.offsets
        centering = None
        if settings.center and offsets:
            centering = CenteringStatistics(settings.center, offsets.train_mean.tolist(), offsets.robust_columns)
        default_options = settings.corpus_defaults.manifest_options
        return {
            PIPELINE_KEY: serialize_components(validated.pipeline_config),
            "revisions": {name: model["revision"] for name, model in pipeline.get_model_revisions().items()},
            "manifest": settings.manifest_digest,
            MANIFEST_OPTIONS_KEY: default_options.to_prediction_options(validated.manifest.hidden_columns).to_dict(),
            "corpora": {
                digest_table(corpus.manifest): corpus.manifest_options.to_prediction_options(()).to_dict()
                for name, corpus in settings.corpora.items()
                if name
            },
            "center": centering.to_dict() if centering else None,
            AUDIO_PREPROCESSING_KEY: preprocessing.to_dict(),
            "expects_speech": preprocessing.trim_pauses
            and non_speech_count < MAX_NON_SPEECH_FRACTION * len(training_rows),
            "clip_seconds": np.quantile(clip_seconds, CLIP_DURATION_QUANTILES).tolist() if clip_seconds else [],
            "short_speech_seconds": float(np.quantile(speech_seconds or [0], CLIP_DURATION_QUANTILES[0])),
        }

    def create_degraded_copy(self, augmentation: Augmentation) -> Self:
        """Return a store in which ``augmentation`` is applied to every clip. It is only for evaluation."""
        rows = np.arange(len(self.validated_corpus.manifest.ids))
        store = copy.copy(self)
        store.pipeline, feature_set = self._prepare_augmented_features(
            self.source.feature_set, rows, augmentation, np.zeros_like(rows)
        )
        store.sequence_sources = {}
        store.source = self._center_features(PrecomputedFeatures(feature_set, len(rows), self._device), rows)
        store._fetchers = {}
        return store

    @property
    def training_sets(self) -> dict[TrainingSet, Self]:
        """A store for each training set of a cross-corpus study. Other runs have only this store."""
        return self._transfer_stores if self.validated_corpus.transfer_column else {TrainingSet(): self}

    @cached_property
    def _transfer_stores(self) -> dict[TrainingSet, Self]:
        """Stores that share the extracted features, but not the centring or the statistics."""
        stores = {}
        for training_set, validated in self.validated_corpus.training_sets.items():
            stores[training_set] = store = copy.copy(self)
            for cached_name in ("description", "speaker_means"):
                vars(store).pop(cached_name, None)
            store.validated_corpus = validated
            store._statistics, store._fetchers, store._layer_weights = None, {}, {}
            store.source = store._center_features(self._uncentered_source, self._manifest_rows)
            store.spec = store._create_spec()
        return stores

    def select_model_group(self, group: ModelGroup, fold_seeds: tuple[FoldSeed, ...]) -> Self:
        """Return a store for one model group on ``fold_seeds``, which shares the features and their statistics."""
        # These are memoised before copying, so that all model groups share them.
        self.compute_statistics()
        _ = self.speaker_means, self.description
        store = copy.copy(self)
        store.spec = replace(self.spec, model_groups=(group,), fold_seeds=fold_seeds)
        store._fetchers = {}
        return store

    def select_fold_seeds(self, fold_seeds: tuple[FoldSeed, ...]) -> Self:
        """Return a store for the members of ``fold_seeds``, which shares the features and any computed statistics."""
        store = copy.copy(self)
        store.spec = replace(self.spec, fold_seeds=fold_seeds)
        return store

    def get_row_indices(self, target: str, split: str, soft: bool = False) -> list[np.ndarray]:
        """Return, for each fold seed, the rows of ``split`` that have a value for ``target``.

        Args:
            target: The name of the target.
            split: "train", "val" or "test".
            soft: Whether a soft label counts as a value.
        """
        corpus, folds = self.validated_corpus.corpus, {fold.number: fold for fold in self.validated_corpus.splits.folds}
        return [
            corpus.select_labeled_rows(folds[fold_seed.fold].get_row_indices(split, fold_seed.repeat), target, soft)
            for fold_seed in self.spec.fold_seeds
        ]

    def get_row_set_keys(self, target: str) -> list[Hashable]:
        """Return a key for each fold seed. Fold seeds that train and validate on the same rows have equal keys."""
        set_counts = {fold.number: len(fold.validation_sets) for fold in self.validated_corpus.splits.folds}
        fold_seeds = self.spec.fold_seeds
        return [(target, fold_seed.fold, fold_seed.repeat % set_counts[fold_seed.fold]) for fold_seed in fold_seeds]

    def compute_statistics(self) -> FeatureStatistics:
        """Compute the feature statistics of all training sets, once. The pass is sharded, so all ranks must call it."""
        if self._statistics is None:
            validated = self.validated_corpus
            row_sets: dict[Hashable, np.ndarray] = {
                (target.name, fold.number, repeat): validated.corpus.select_labeled_rows(rows, target.name)
                for target in self.spec.targets
                for fold in validated.splits.folds
                for repeat, rows in enumerate(fold.get_training_sets()[: validated.seed_count])
            }
            self._statistics = FeatureStatistics(self.source, row_sets, self.copy_indices)
            validated.add_notes(*(note for note in self._statistics.notes if note not in validated.notes))
        return self._statistics

    def get_training_statistics(self, target: str) -> TrainingStatistics:
        """Return the statistics from which each fold seed's model of ``target`` takes its scaling and class weights."""
        statistics, keys = self.compute_statistics(), self.get_row_set_keys(target)
        values = self.validated_corpus.corpus.values[target]
        return TrainingStatistics(
            *statistics.get_moments(keys),
            targets=[torch.from_numpy(values[rows]) for rows in self.get_row_indices(target, "train")],
            get_quantiles=partial(statistics.get_quantiles, keys),
            get_layer_weights=partial(self._get_layer_weights, target),
        )

    def _get_layer_weights(self, target: str, feature_slice: FeatureSlice) -> Tensor:
        """Return the layer weights [fold seeds, layers] of one feature. They are computed once for each row set."""
        keys = [(row_set_key, feature_slice.feature.name) for row_set_key in self.get_row_set_keys(target)]
        if not self._layer_weights.keys() >= set(keys):
            corpus, fetch_features = self.validated_corpus.corpus, self.source.create_fetcher([feature_slice.columns])
            vectors = self.spec.get_target(target).encode_targets(torch.from_numpy(corpus.values[target])).float()

            def read_features(rows: np.ndarray) -> Tensor:
                return fetch_features(torch.from_numpy(rows)[None], None)[0]

            train_sets, val_sets = self.get_row_indices(target, "train"), self.get_row_indices(target, "val")
            for key, train_rows, val_rows in zip(keys, train_sets, val_sets, strict=True):
                if key not in self._layer_weights:
                    moments = torch.cat(self.compute_statistics().get_moments(key[:1]))
                    self._layer_weights[key] = compute_layer_weights(
                        read_features,
                        vectors,
                        sample_rows(train_rows, corpus.manifest.ids),
                        sample_rows(val_rows, corpus.manifest.ids),
                        moments[:, feature_slice.columns].view(3, feature_slice.depth, -1),
                    )
        return torch.stack([self._layer_weights[key] for key in keys])

    @cached_property
    def speaker_means(self) -> "SpeakerMeans | None":
        """The speakers' mean features, if any target uses within-speaker training."""
        if any(uses_within_speaker_training(self.validated_corpus, target.name) for target in self.spec.targets):
            return SpeakerMeans.from_source(self.validated_corpus, self.source, self._manifest_rows)
        return None

    def create_loader(
        self,
        split: str,
        get_epoch: Callable[[], int] | None = None,
        needs_features: Callable[[int], bool] | None = None,
    ) -> StackedBatchLoader:
        """Return the loader of ``split`` for all model groups. ``StackedBatchLoader`` explains the callbacks."""
        datasets = [self.get_split_dataset(group, split) for group in self.spec.model_groups]
        return StackedBatchLoader(datasets, self.spec.fold_seeds, get_epoch, needs_features)

    def get_split_dataset(self, group: ModelGroup, split: str) -> SplitDataset:
        """Return the dataset of ``group`` for ``split``, which is "train", "val" or "test"."""
        validated, target, is_training = self.validated_corpus, group[0].target, split == "train"
        column_sets = [self.spec.get_column_indices(model) for model in group]
        if group not in self._fetchers:
            with torch.inference_mode(False):  # Validation may come first, but training reuses the fetcher's buffer.
                self._fetchers[group] = self.source.create_fetcher(column_sets)
        row_indices = self.get_row_indices(target, split, soft=is_training)
        fetch_speaker_means = None
        if is_training:
            batch_size, step_count = validated.get_batch_size_and_steps(target)
            if uses_within_speaker_training(validated, target) and self.speaker_means:
                fetch_speaker_means = self.speaker_means.create_fetcher(column_sets)
        else:
            batch_size, step_count = compute_evaluation_steps(row_indices, column_sets, self.source.max_batch_size)
        values = validated.corpus.get_target_values(target, soft=is_training)
        return SplitDataset(
            fetch_features=self._fetchers[group],
            targets=torch.from_numpy(values[self._manifest_rows]).float(),
            row_indices=row_indices,
            batch_size=batch_size,
            step_count=step_count,
            copy_indices=self.copy_indices,
            fetch_speaker_means=fetch_speaker_means,
            is_precomputed=not validated.settings.on_the_fly,
        )


@dataclass(frozen=True)
class SpeakerMeans:
    """The speaker means for within-speaker training, which centres only training batches.

    Attributes:
        means: The mean features [groups, width].
        group_indices: The group of each row of the feature matrix.
        weights: The fraction of its group's offset to subtract from each row. It is 0 for an unknown speaker.
    """

    means: Tensor
    group_indices: Tensor
    weights: Tensor

    @classmethod
    def from_source(cls, validated: ValidatedCorpus, source: FeatureSource, manifest_rows: np.ndarray) -> Self:
        """Average ``source`` by speaker and partition, so that no test row enters the mean of a training row."""
        splits, names = validated.splits, get_group_names(validated.manifest, "speaker")
        partitions = np.full(len(names), -1)
        partitions[splits.development] = 0
        for fold in splits.folds:
            partitions[np.intersect1d(fold.test, splits.development)] = fold.number + 1
        has_speaker = names != ""
        groups = encode_groups(np.where(has_speaker, names, " "), partitions)
        statistics = GroupStatistics.from_batches(source.iterate_batches(len(groups)), groups, source.robust_columns)
        group_sizes = statistics.group_sizes[groups]
        weights = torch.from_numpy(has_speaker * group_sizes / (group_sizes + PRIOR_ROW_COUNT)).float()
        means = (statistics.sums / statistics.counts).float()
        return cls(means, torch.from_numpy(groups[manifest_rows]), weights[manifest_rows])

    def compute_mean(self, rows: np.ndarray) -> Tensor:
        """Return the mean [width] of the speaker means of ``rows``, ignoring missing values."""
        counts = self.group_indices[rows].bincount(minlength=len(self.means)).float()
        return (counts @ self.means.nan_to_num(0)) / (counts @ (~self.means.isnan()).float()).clamp(min=1)

    def create_fetcher(self, column_sets: Sequence[np.ndarray]) -> SpeakerMeanFetcher:
        """Return the function that reads the means and weights for a model group, whose models read ``column_sets``."""
        indexer = BatchIndexer.from_matrix(self.means, column_sets)

        def fetch_speaker_means(row_indices: Tensor, is_centered: Tensor) -> tuple[Tensor, Tensor]:
            weights = self.weights[row_indices] * is_centered
            return indexer.gather(self.group_indices[row_indices]), weights.repeat(len(column_sets), 1)[:, :, None]

        return fetch_speaker_means


def _compute_training_fingerprint(validated: ValidatedCorpus, data_fingerprint: str, batch_size: int) -> str:
    """Digest the training data with the settings that affect training. Checkpoints store it, so its layout is fixed."""
    settings, rows = validated.settings, validated.splits.development
    fields: list[Any] = [data_fingerprint, batch_size, settings.augment.get_cache_key_fields()]
    target_names = [target.name for target in validated.corpus.targets]
    within_speaker_targets = [name for name in target_names if uses_within_speaker_training(validated, name)]
    if settings.center or within_speaker_targets:
        fields += [settings.center, within_speaker_targets, *validated.manifest.speaker_labels[rows]]
    if settings.train_fraction < 1:
        fields.append(settings.train_fraction)
    return digest_json(fields)
