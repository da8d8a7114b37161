"""The LightningDataModule."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import DataLoader

from affectnet.data.augmentation import Augmentation
from affectnet.data.corpus import Corpus
from affectnet.data.datasets import Batch, FeatureDataset, encode_targets
from affectnet.data.feature_store import FeatureStore
from affectnet.data.labels.columns import TargetKind
from affectnet.data.loading import load_corpus
from affectnet.data.settings import (
    CorpusKeys,
    DataSettings,
    PathOrFrame,
    VoteColumns,
    coerce_named_manifests,
    coerce_table_source,
)
from affectnet.data.spec import CheckpointMetadata, FoldSeed, ModelGroup
from affectnet.data.splits.folds import Fold
from affectnet.data.validation import ValidatedCorpus
from affectnet.derive import Step
from affectnet.errors import InputError, raise_for_issues
from affectnet.features import Feature
from affectnet.features.pipeline.config import requires_end_to_end
from affectnet.features.vad.detection import VadName
from affectnet.io.cache import Cache
from affectnet.io.config.arguments import coerce_argument, copy_containers, get_parameter_names
from affectnet.io.config.class_paths import serialize
from affectnet.io.manifest_options import LabelMappings, RowFilters, ValueCodes

NO_AUGMENTATION = Augmentation()


@runtime_checkable
class BatchConsumer(Protocol):
    """A LightningModule that validates its ``AffectData``, and creates its batches instead of the default ones."""

    def configure_data(self, data: "AffectData", stage: str) -> bool:
        """Check the settings, and call ``data.validate_corpus`` with the metadata of a trained model, if any.

        ``AffectData`` calls this in ``prepare_data`` and in ``setup``, before it extracts any feature.

        Returns:
            False if that metadata is in a checkpoint that Lightning has yet to load. The module must then call
            ``data.validate_corpus`` and ``data.extract_features`` in ``on_load_checkpoint``.
        """
        ...

    def create_loader(self, data: "AffectData", split: str) -> Iterable[Any]:
        """Return the batches of ``split``, which is "train", "val" or "test"."""
        ...


class AffectData(LightningDataModule):
    """A corpus with its features and its speaker-independent folds.

    Args:
        manifest: A CSV, TSV, Excel, Parquet or JSON table with one row per utterance, or from Python a DataFrame. The
            standard columns are id, audio, start, end, text, speaker, dialogue, turn, split and fold, each needed only
            where it is used. To train on several corpora, name each, as in {emodb: emodb.csv, nemo: nemo.csv}. An
            entry may also be a mapping with manifest, test_only, and any of the keys below that control how a table is
            read.
        targets: The columns to predict, each with a separate model. Decimals are regression targets, and words are
            classes. For integers, map each name to regression, classification or a list of its classes.
        features: The feature extractors by name, each a class_path with init_args.
        derive: Preprocessing steps by name, such as speech recognition or denoising. Each adds a column that features
            and other steps can name as their input. Only the steps that a feature depends on are run.
        folds: The number of speaker-independent cross-validation folds, or speaker for leave-one-speaker-out (LOSO).
            A dev split or a fold column in the manifest takes precedence over a number. Two to four speakers get at
            most one fold each.
        seeds: The number of models to train on each fold, whose predictions are averaged. auto gives each test row an
            ensemble of at least five, and is 1 for EndToEndModel.
        batch_size: The training batch size of each model, summed over all devices. auto is 32, or 64 from 1,024
            training rows, or 128 from 2,048. For EndToEndModel it is 16.
        columns: The manifest's names for the standard columns, such as {audio: file, speaker: participant}. null
            ignores a standard column, even if a header matches it.
        audio_root: The directory against which relative audio paths are resolved. By default the manifest's directory,
            or for a DataFrame the working directory.
        where: Use only the rows that meet all these conditions, such as {gender: female, session: [1, 2], age: {min:
            18}, quality: {not: poor}}.
        relabel: Label mappings by column, such as {emotion: {angry: anger, excited: happiness}}.
        other_labels: How to handle labels that are not among a target's classes. error stops the run, and drop excludes
            and counts them.
        augment: Waveform augmentation of the training rows, such as {copies: 1} for offline augmentation with noise,
            reverberation and a telephone band.
        center: Speaker or corpus normalisation, which subtracts each speaker's or corpus's mean from the features. It
            reads the inputs of the test rows, but not their labels. It lowers accuracy if a speaker or a corpus has
            mostly one emotion.
        trim_pauses: Remove non-speech by voice activity detection (VAD) before feature extraction. Leading and trailing
            non-speech is dropped, and pauses are shortened to 0.5 s. predict then gives no prediction for a recording
            without speech.
        vad: The voice activity detector for trim_pauses. hybrid also detects shouts, screams, laughter and whispers.
            silero is Silero VAD alone, which rejects most music but also much emotional speech.
        normalize_level: Loudness normalisation, which scales the speech of every clip to the same level before feature
            extraction.
        cache_dir: The directory of the feature cache. By default $AFFECTNET_CACHE, or else the user's cache directory.
        skip_bad_rows: Skip and list the rows that lack a readable recording, a speaker, a fold or a row in a feature
            table, instead of stopping.
        raters: By target, the columns with individual raters' annotations, such as {valence: [valence_a1,
            valence_a2]}. They add scores against each rater, and inter-rater agreement. If the manifest lacks the
            target, it is their mean or their majority vote.
        ratings: A long-format table with one row per rating, and the columns id, rater and the targets. It is an
            alternative to raters.
        votes: By target, the column of vote counts for each class, such as {emotion: {anger: votes_anger, fear:
            votes_fear}}. The target is the majority vote, even if the manifest has a column with the target's name.
            The counts also provide soft_labels and inter-rater agreement.
        soft_labels: Train classifiers on the distribution of the raters' votes, instead of on a single label.
        scales: The bounds of each rating scale, such as {valence: [-1, 1]}. The ratings of a corpus that specifies
            another scale are mapped to it. A corpus that specifies none must already use it.
        within_speakers: Within-speaker training, which subtracts the speaker's mean from most training rows and from no
            other rows. It improves cross-corpus generalisation, at a small cost within the training corpora. auto
            enables it for classification on several corpora.
        train_fraction: Train on this fraction of each fold's training speakers. The validation and test rows do not
            change. Smaller fractions are nested in larger ones, so a sweep gives a learning curve.
        inputs: The names of the features that the model reads, by default all. The others can be the source of a
            Context, and their rows are validated as usual.
        on_the_fly: Extract features in every step instead of caching them. It is far slower, but allows online
            augmentation, which differs in every epoch.
        audio_path: A template that builds each audio path from other columns, such as wav/{session}/{audio}.wav.
        speaker_pattern: A regular expression whose group matches the speaker in each recording's name, such as ^(..)_.
        channel: The audio channel to use (1, 2 and so on, or left or right), or the column that specifies it for each
            row. By default, and with mix, the channels are downmixed.
        sheet: The worksheet that holds the manifest, if several in the workbook match.
        missing_values: The codes for a missing value in ratings, labels and feature columns, such as [999, -99], or by
            column, such as {valence: [-1]}. A target's codes also apply to its raters.
        real_values: Values that resemble such codes but are valid, in the same form.
        allow_shared_audio: Continue if two partitions of a split share audio, a feature row, or a recording without
            speakers. This leakage inflates the scores, and the run reports it.
        trusted_columns: Feature columns to exempt from the target leakage check, because they resemble a target but are
            not derived from it. List speaker if each speaker really has only one clip.

    Example:
        The DataLoaders cover one fold, by default the first, and yield ``affectnet.data.datasets.Batch`` tuples that
        any LightningModule can use. affectnet's models create their own batches instead.
        To cross-validate a custom module::

            data.setup("fit")
            for fold_number in data.fold_numbers:
                fold_data = data.select_fold(fold_number)
                module, trainer = MyModule(data.feature_widths, data.classes), Trainer(max_epochs=20)
                trainer.fit(module, datamodule=fold_data)
                trainer.test(module, datamodule=fold_data)
    """

    def __init__(
        self,
        manifest: dict[str, CorpusKeys | PathOrFrame] | PathOrFrame,
        targets: list[str] | dict[str, TargetKind] = [],
        features: dict[str, Feature] = {},
        derive: dict[str, Step] = {},
        folds: int | Literal["speaker"] = 5,
        seeds: int | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        cache_dir: Path | None = None,
        on_the_fly: bool = False,
        augment: Augmentation = NO_AUGMENTATION,
        skip_bad_rows: bool = False,
        raters: dict[str, list[str]] = {},
        columns: dict[str, str | None] = {},
        sheet: str | int | None = None,
        channel: int | str | None = None,
        missing_values: ValueCodes = [],
        real_values: ValueCodes = [],
        allow_shared_audio: bool = False,
        trusted_columns: list[str] = [],
        audio_root: Path | None = None,
        trim_pauses: bool = True,
        normalize_level: bool = True,
        audio_path: str | None = None,
        speaker_pattern: str | None = None,
        where: RowFilters = {},
        relabel: LabelMappings = {},
        other_labels: Literal["error", "drop"] = "error",
        scales: dict[str, list[float]] = {},
        ratings: PathOrFrame | None = None,
        soft_labels: bool = False,
        center: Literal["speaker", "corpus"] | None = None,
        within_speakers: bool | Literal["auto"] = "auto",
        train_fraction: float = 1.0,
        votes: VoteColumns = {},
        inputs: list[str] | None = None,
        vad: VadName = "hybrid",
    ) -> None:
        super().__init__()
        arguments = locals()
        # Each argument becomes an attribute, which may be changed between runs.
        vars(self).update({name: arguments[name] for name in get_parameter_names(AffectData)})
        self._seed: int | None = None
        self._transfer_column = ""
        self._fold_number: int | None = None
        self._repeat = 0
        self._reset_state(self.settings)

    def _reset_state(self, settings: DataSettings) -> None:
        """Discard the corpus and the features, and record the ``settings`` for which they will be loaded."""
        self._loaded_settings = settings
        self._validated_corpus: ValidatedCorpus | None = None
        self._feature_store: FeatureStore | None = None
        self._is_stale = False

    @property
    def settings(self) -> DataSettings:
        """An immutable snapshot of the current arguments."""
        keys = {
            name: coerce_argument(AffectData.__init__, name, vars(self)[name], "data.")
            for name in get_parameter_names(AffectData)
        }
        manifest = keys["manifest"]
        if isinstance(manifest, pd.DataFrame):
            keys["audio_root"] = keys["audio_root"] or Path.cwd()
        if isinstance(manifest, dict):
            keys["manifest"] = coerce_named_manifests(manifest, keys["audio_root"])
        else:
            keys["manifest"] = coerce_table_source(manifest)
        keys["ratings"] = coerce_table_source(keys["ratings"], "of ratings")
        if isinstance(keys["targets"], dict):
            keys["targets"] = {
                name: kind if isinstance(kind, str) else serialize(list(kind)) for name, kind in keys["targets"].items()
            }
        if isinstance(keys["augment"], dict):
            keys["augment"] = Augmentation(**keys["augment"])
        return DataSettings(**copy_containers(keys))

    @property
    def seed(self) -> int:
        """The seed that was passed to ``copy``, or else that of ``seed_everything``, or else 0."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self._seed is None else self._seed

    @property
    def validated_corpus(self) -> ValidatedCorpus:
        """The result of the last ``validate_corpus``."""
        if self._validated_corpus is None:
            raise RuntimeError("The corpus is not loaded. Call setup('fit') first.")
        return self._validated_corpus

    @property
    def feature_store(self) -> FeatureStore:
        """The result of the last ``extract_features``."""
        if self._feature_store is None:
            raise RuntimeError("The features are not extracted. Call setup('fit') first.")
        return self._feature_store

    @property
    def feature_widths(self) -> dict[str, int]:
        """The width of each feature in a batch, by name. It is available after ``setup``."""
        source = self.feature_store.source
        widths = dict(zip(source.feature_set, source.feature_widths, strict=True))
        return {name: widths[name] for name in self.validated_corpus.settings.input_features}

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """The class names of each target in index order, or () for a rating. They are available after ``setup``."""
        return {target.name: target.classes for target in self.feature_store.spec.targets}

    @property
    def fold_numbers(self) -> list[int]:
        """The numbers that ``select_fold`` takes. They are available after ``setup``."""
        return [fold.number for fold in self.validated_corpus.splits.folds]

    @property
    def row_ids(self) -> np.ndarray:
        """The ids of the manifest rows that a batch's ``row_indices`` refer to. They are available after ``setup``."""
        return self.validated_corpus.manifest.ids

    def copy(self, seed: int | None = None, **changes: Any) -> Self:
        """Return a copy that has loaded nothing, with ``changes`` to its arguments and optionally a fixed ``seed``."""
        data, settings = copy.copy(self), self.settings
        vars(data).update({name: getattr(settings, name) for name in get_parameter_names(AffectData)} | changes)
        data.trainer, data._seed = None, self._seed if seed is None else seed
        data._reset_state(data.settings)
        return data

    def select_fold(self, number: int, repeat: int = 0) -> Self:
        """Return a copy whose DataLoaders cover one fold. It shares any features that are extracted.

        Args:
            number: One of ``fold_numbers``.
            repeat: The index among the fold's ``seeds`` models, which may have different validation rows.
        """
        data = copy.copy(self)
        data.trainer, data._fold_number, data._repeat, data._is_stale = None, number, repeat, False
        return data

    def select_features(self, names: Iterable[str]) -> Self:
        """Return a copy that reads and extracts only the features ``names``."""
        settings = self.settings
        features = {name: settings.features[name] for name in names}
        inputs = settings.inputs and [name for name in settings.inputs if name in features]
        return self.copy(features=features, inputs=inputs)

    def copy_for_transfer(self, column: str) -> Self:
        """Return a copy with the training sets of a cross-corpus study over ``column``."""
        data = self.copy()
        data._transfer_column = column
        return data

    def select_model_group(self, group: ModelGroup, fold_seeds: tuple[FoldSeed, ...]) -> Self:
        """Return a copy whose stacked batches serve one model group on ``fold_seeds``, from the same features."""
        return self.replace_feature_store(self.feature_store.select_model_group(group, fold_seeds))

    def replace_feature_store(self, feature_store: FeatureStore) -> Self:
        """Return a copy that serves ``feature_store``."""
        data = copy.copy(self)
        data._feature_store, data._validated_corpus = feature_store, feature_store.validated_corpus
        data._is_stale = False
        return data

    def load_corpus(self) -> Corpus:
        """Read and return the rows and labels, without creating folds or changing this DataModule."""
        settings = self.settings
        corpus, issues = load_corpus(settings, Cache(settings.cache_dir))
        raise_for_issues(issues)
        return corpus

    def validate_corpus(
        self, stage: str = "fit", checkpoint: CheckpointMetadata | None = None, defaults: Mapping[str, Any] = {}
    ) -> ValidatedCorpus:
        """Read and validate the corpus and create its folds, unless the loaded ones still apply.

        Args:
            stage: A Trainer's stage, or "extract", which needs no targets.
            checkpoint: The metadata of a trained model. Without it, all stages of a Trainer get the data of "fit".
            defaults: The model's values for the arguments that are ``auto``.
        """
        if checkpoint is None and stage != "extract":
            stage = "fit"
        settings = self.settings
        if automatic := {key: value for key, value in defaults.items() if getattr(settings, key) == "auto"}:
            settings = replace(settings, **automatic)
        if settings != self._loaded_settings or not self._can_reuse_corpus(stage, checkpoint):
            self._reset_state(settings)
            self._validated_corpus = ValidatedCorpus(settings, stage, checkpoint, self._transfer_column)
        return self.validated_corpus

    def _can_reuse_corpus(self, stage: str, checkpoint: CheckpointMetadata | None) -> bool:
        """Return whether the loaded corpus and features are valid for ``stage`` and ``checkpoint``."""
        validated, store = self._validated_corpus, self._feature_store
        if validated is None:
            return False
        if checkpoint is None:
            is_same_seed = store is None or store.seed == self.seed
            return validated.checkpoint is None and validated.stage == stage and is_same_seed and not self._is_stale
        if validated.checkpoint and validated.checkpoint.spec is checkpoint.spec and validated.stage == stage:
            return True
        # A model's training data serves it in every stage, unless a fit needs augmented copies that were not extracted.
        lacks_copies = stage == "fit" and validated.settings.augment.copies > 0
        has_all_rows = validated.stage == "fit" or (validated.stage == "validate" and not lacks_copies)
        return has_all_rows and store is not None and store.spec.is_same_training(checkpoint.spec)

    def extract_features(self) -> FeatureStore:
        """Extract the features that the cache lacks, once. The rows are sharded, so all ranks must call it."""
        if self._feature_store is None:
            validated = self._validated_corpus or self.validate_corpus()
            device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
            self._feature_store = FeatureStore(validated, self.seed, device)
        return self._feature_store

    @property
    def _running_module(self) -> LightningModule | None:
        is_running = self.trainer is not None and self.trainer.state.status == TrainerStatus.RUNNING
        return self.trainer.lightning_module if self.trainer and is_running else None

    def _validate_for_module(self, stage: str) -> bool:
        """Validate the corpus for the running module. Return False if that must wait for the module's checkpoint."""
        module = self._running_module
        if isinstance(module, BatchConsumer):
            return module.configure_data(self, stage)
        if stage != "fit":  # A module is evaluated on the data that it was trained on.
            self._is_stale = False
        self.validate_corpus()
        return True

    def prepare_data(self) -> None:
        """Validate the corpus in one process of each node, so that bad input stops a run before extraction starts."""
        stage = self.trainer.state.fn if self.trainer and self._running_module else None
        self._validate_for_module(stage.value if stage else "fit")

    def setup(self, stage: str) -> None:
        """Validate the corpus, and extract the features that the cache lacks, sharded across all ranks."""
        if self._validate_for_module(stage):
            self.extract_features()

    def teardown(self, stage: str) -> None:
        """Mark the corpus for reloading by the next new model, unless a fixed seed ties this copy to one run."""
        self._is_stale = self._seed is None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def train_dataloader(self) -> Iterable[Any]:
        """Return the shuffled training rows of the selected fold. An incomplete last batch is dropped."""
        return self._create_loader("train")

    def val_dataloader(self) -> Iterable[Any]:
        """Return the validation rows of the selected fold."""
        return self._create_loader("val")

    def test_dataloader(self) -> Iterable[Any]:
        """Return the test rows of the selected fold."""
        return self._create_loader("test")

    def predict_dataloader(self) -> Iterable[Batch]:
        """Return every row of the manifest, whatever its split, without targets."""
        source, module = self.extract_features().source, self._running_module
        if isinstance(module, BatchConsumer):
            return self._iterate_all_rows()
        # AffectModel.forward also takes the sources of Contexts that data.inputs omits.
        feature_names = list(self.feature_widths if module else source.feature_set)
        dataset = FeatureDataset(source, np.arange(len(self.row_ids)), feature_names, targets={})
        return DataLoader(dataset, batch_size=source.max_batch_size)

    def _iterate_all_rows(self) -> Iterator[Batch]:
        """Yield all rows on every rank. Lightning would shard a DataLoader."""
        source = self.feature_store.source
        for rows, matrix in source.iterate_batches(len(self.row_ids)):
            yield Batch(source.split_features(matrix), {}, torch.from_numpy(rows))

    def _create_loader(self, split: str) -> Iterable[Any]:
        module, is_training = self._running_module, split == "train"
        if isinstance(module, BatchConsumer):
            return module.create_loader(self, split)

        if self._feature_store is None or self.validated_corpus.checkpoint:
            self.setup("fit")
        validated, store = self.validated_corpus, self.feature_store
        self._check_single_fold_support()
        if split == "test":
            validated.require_test_rows("test_dataloader")
        corpus, split_rows = validated.corpus, self._get_selected_fold().get_row_indices(split, self._repeat)
        labeled_sets = (corpus.select_labeled_rows(split_rows, name, soft=is_training) for name in self.classes)
        rows = reduce(np.union1d, labeled_sets)
        copy_indices = store.copy_indices if is_training else None
        targets = encode_targets(corpus, soft=is_training)
        dataset = FeatureDataset(store.source, rows, list(self.feature_widths), targets, copy_indices)
        # data.batch_size is summed over all devices.
        world_size = self.trainer.world_size if self.trainer and module else 1
        batch_size = max(1, min(validated.batch_size, len(rows)) // world_size)
        return DataLoader(dataset, batch_size=batch_size, shuffle=is_training, drop_last=is_training)

    @property
    def selected_fold_seed(self) -> FoldSeed | None:
        """The member that ``select_fold`` selected, if it was called. It is available after ``setup``."""
        if self._fold_number is None:
            return None
        fold_seed = FoldSeed(self.feature_store.seed, self._get_selected_fold().number, self._repeat)
        if fold_seed not in self.feature_store.spec.fold_seeds:
            seed_count = self.validated_corpus.seed_count
            raise InputError(f"select_fold takes a repeat below data.seeds={seed_count}, got {self._repeat!r}.")
        return fold_seed

    def _get_selected_fold(self) -> Fold:
        for fold in self.validated_corpus.splits.folds:
            if self._fold_number in (None, fold.number):
                return fold
        raise InputError(f"select_fold takes one of the fold numbers {self.fold_numbers}, got {self._fold_number!r}.")

    def _check_single_fold_support(self) -> None:
        """Raise an ``InputError`` for the settings that only stacked batches implement."""
        store, settings = self.feature_store, self.validated_corpus.settings
        settings.require_feature_augmentation()
        if settings.within_speakers is True:
            raise InputError("data.within_speakers=True needs one of affectnet's models. Use data.center instead.")
        if names := [name for name, feature in settings.features.items() if requires_end_to_end(feature)]:
            raise InputError(f"trainable_layers and context_turns need EndToEndModel. Remove them from {names}.")
        target_names = {name.casefold() for name in self.classes}
        for shape in store.source.shapes:
            is_input_table = shape.is_user_table and shape.name in settings.input_features
            if is_input_table and (columns := [name for name in shape.columns if name.casefold() in target_names]):
                raise InputError(
                    f"The feature {shape.name!r} contains the target columns {columns}, which a custom module would "
                    "read. List only its other columns in data.features."
                )
