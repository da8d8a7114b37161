"""The starting point of a new member: its statistics, and the weights of ``model.init_from``."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from affectnet.data.datamodule import AffectData
from affectnet.data.feature_store import FeatureStore
from affectnet.data.leakage.pretrained_corpora import summarize_pretrained_overlap
from affectnet.data.leakage.training_overlap import TrainingOverlap, merge_training_digests
from affectnet.data.sequences.dataset import select_rows
from affectnet.data.sequences.sources import SequenceSet
from affectnet.data.spec import EnsembleSpec, ModelSpec, TrainingDigests
from affectnet.data.validation import ValidatedCorpus
from affectnet.errors import InputError, raise_for_issues
from affectnet.features.base import FeatureShape
from affectnet.models.checkpoint_validation import read_ensemble_spec
from affectnet.models.end_to_end.embedding import embed_rows
from affectnet.models.end_to_end.members import get_member_state, read_sequence_features
from affectnet.models.end_to_end.network import EndToEndNetwork, select_sequence_features
from affectnet.models.end_to_end.prior import Prior, restore_prior
from affectnet.models.end_to_end.prior_fitting import fit_output_maps
from affectnet.models.end_to_end.source_features import get_prior_features
from affectnet.models.end_to_end.trunk import TableFrames
from affectnet.runs.checkpoints import MEMBERS_KEY, METADATA_KEY, find_export_index
from affectnet.runs.notes import Note

# The statistics of embeddings and table frames are estimated from this many training rows.
EMBEDDING_SAMPLE_SIZE, TABLE_SAMPLE_SIZE = 96, 1024
VARIANCE_SHRINKAGE = 0.05
# The standard error of the trained embeddings' mean is then 6% of their standard deviation.
FINAL_MEAN_SAMPLE_SIZE = 256


def fit_statistics(network: EndToEndNetwork, store: FeatureStore, sequences: SequenceSet) -> None:
    """Set every scaling of ``network`` from its training rows. Every rank must call this."""
    store.compute_statistics()
    member_store = store.select_fold_seeds((network.fold_seed,))
    for target, head in network.heads_by_target.items():
        head.fit_statistics(member_store.get_training_statistics(target.name))
    if network.prior:
        fit_output_maps(network.prior, network.output_layers, member_store)

    rows = _shuffle_training_rows(network, store)
    for name, frames in network.trunk.encoders_by_name.items():
        if isinstance(frames, TableFrames):
            source = sequences.sources[name]
            windows = [source.get_window(index) for index in source.row_offsets[rows[:TABLE_SAMPLE_SIZE]].tolist()]
            frames.standardizer.fit_statistics(torch.cat(windows))
    if network.max_lengths:
        embeddings = embed_rows(network.eval(), sequences, rows[:EMBEDDING_SAMPLE_SIZE]).values
        for name, standardizer in network.standardizers_by_name.items():
            standardizer.fit_statistics(embeddings[name], VARIANCE_SHRINKAGE)
        network.embedding_mean.copy_(torch.cat([values.mean(0) for values in embeddings.values()]))


def update_embedding_mean(network: EndToEndNetwork, store: FeatureStore, sequences: SequenceSet) -> None:
    """Set the mean of the trained embeddings, onto which ``predict --center speaker`` shifts each speaker."""
    if network.max_lengths and not store.source.offsets:  # With data.center, the heads rely on the running mean.
        rows = _shuffle_training_rows(network, store)[:FINAL_MEAN_SAMPLE_SIZE]
        embeddings = embed_rows(network.eval(), sequences, rows).values
        network.embedding_mean.copy_(torch.cat([values.mean(0) for values in embeddings.values()]))


def _shuffle_training_rows(network: EndToEndNetwork, store: FeatureStore) -> np.ndarray:
    return np.random.default_rng(0).permutation(select_rows(store, network.fold_seed, "train"))


class SourceModel:
    """The checkpoint or export that ``model.init_from`` names. A subclass defines what a new member takes from it.

    Args:
        source: The value of ``model.init_from``.
        checkpoint: The result of ``load_checkpoint`` for it.
    """

    def __init__(self, source: str, checkpoint: dict[str, Any]) -> None:
        self.source, self.label = source, f"model.init_from={source}"
        self._spec, self._settings = read_ensemble_spec(checkpoint), checkpoint["hyper_parameters"]

    def add_features(self, data: AffectData) -> AffectData:
        """Return ``data``, or a copy with the features that the source needs."""
        return data

    def create_prior(self, spec: EnsembleSpec, validated: ValidatedCorpus) -> Prior | None:
        """Return the unfitted prior for a new member with the inputs of ``spec``, if it gets one."""
        return None

    def load_into(self, network: EndToEndNetwork, spec: EnsembleSpec) -> None:
        """Copy the weights that ``network``, whose statistics are set, shares with the source."""

    def add_training_digests(self, spec: EnsembleSpec) -> EnsembleSpec:
        """Return ``spec`` with the source's training rows too, so that ``test`` detects leakage from either fit."""
        return replace(
            spec, training_digests=merge_training_digests(spec.training_digests, self._spec.training_digests)
        )

    def check_data(self, validated: ValidatedCorpus) -> None:
        """Raise ``InputError`` if the source was trained or validated on a test row of ``validated``."""
        if self._spec.training_digests == TrainingDigests():
            validated.add_new_notes(self._summarize_unknown_rows(validated))
        elif not validated.settings.allow_shared_audio:
            duplicates, test_rows = validated.splitter.duplicates, set(validated.test_rows.tolist())
            overlap = TrainingOverlap(validated.corpus, duplicates, self._spec.training_digests, False)
            raise_for_issues(issue for row, issue in overlap.find_leakage(self.label) if row in test_rows)

    def _summarize_unknown_rows(self, validated: ValidatedCorpus) -> Iterator[Note | str]:
        """Yield the notes on leakage from a source that has no digests of its training rows."""
        if find_export_index(self.source) == find_export_index(None):
            yield from summarize_pretrained_overlap(validated)
        else:
            yield (
                "model.init_from is an export, which does not identify its training rows. The scores are valid only if "
                "it was not trained on these test rows or their speakers."
            )


class InitialWeights(SourceModel):
    """An ``EndToEndModel``, whose first member provides the initial weights, and its prior if it has one."""

    def __init__(self, source: str, checkpoint: dict[str, Any]) -> None:
        super().__init__(source, checkpoint)
        self._state = get_member_state(checkpoint["state_dict"], 0)
        self._member = checkpoint[METADATA_KEY][MEMBERS_KEY][0]
        self._prior_features = get_prior_features(checkpoint, self.label)
        if not self._prior_features and not any(key.startswith("trunk.") for key in self._state):
            raise InputError(
                f"{self.label} has no end-to-end trunk: it reads only pooled features, or predates affectnet 0.8.0. "
                "Name an AffectModel, a LinearProbe, or a newer EndToEndModel with an encoder."
            )
        self._sequence_shapes = select_sequence_features(self._spec, read_sequence_features(checkpoint), self._settings)

    @override
    def add_features(self, data: AffectData) -> AffectData:
        return self._prior_features.add_to_data(data) if self._prior_features else data

    @override
    def create_prior(self, spec: EnsembleSpec, validated: ValidatedCorpus) -> Prior | None:
        if not self._prior_features:
            return None
        stored, names = self._member["prior"], self._prior_features.get_input_names(validated.pipeline_config.features)
        features = {source_name: names[name] for source_name, name in stored["features"].items()}
        return restore_prior(stored | {"features": features}, spec, _select_module_state(self._state, "prior"))

    @override
    def load_into(self, network: EndToEndNetwork, spec: EnsembleSpec) -> None:
        """Load each encoder that ``network`` shares with the source, and each head with the same target and inputs.

        Raises:
            InputError: If a shared encoder trains other tensors, or if the networks have encoders but share none.
        """
        shapes = {shape.name: shape for shape in spec.features}
        # A feature's name may differ, but not its settings.
        source_indices = {_get_signature(shape): index for index, shape in enumerate(self._sequence_shapes)}
        indices = [source_indices.get(_get_signature(shapes[name])) for name in network.max_lengths]
        # In an ablation, the shared encoder may be among the features that this network does not read.
        if network.encoders and source_indices.keys().isdisjoint(map(_get_signature, spec.features)):
            names = ", ".join(repr(shape.name) for shape in self._sequence_shapes)
            raise InputError(
                f"No encoder in data.features has the model and the settings of {names} in model.init_from="
                f"{self.source}. Copy that feature from the config.yaml of its run."
            )
        is_same_trunk = indices == list(range(len(self._sequence_shapes)))
        for index, (name, source_index) in enumerate(zip(network.max_lengths, indices, strict=True)):
            if source_index is None:
                continue
            if not self._load_module(network, f"trunk.encoders.{index}", f"trunk.encoders.{source_index}"):
                raise InputError(
                    f"The feature {name!r} must have the same trainable_layers, and the model the same lora_rank="
                    f"{self._settings['lora_rank']}, as in model.init_from={self.source}."
                )
            for prefix in ("trunk.poolings", "standardizers"):
                is_same_trunk &= self._load_module(network, f"{prefix}.{index}", f"{prefix}.{source_index}")
        if is_same_trunk and self._load_module(network, "trunk.cross_attention", "trunk.cross_attention"):
            self._load_heads(network, spec)

    def _load_heads(self, network: EndToEndNetwork, spec: EnsembleSpec) -> None:
        source_indices = {_get_head_signature(self._spec, model): i for i, model in enumerate(self._spec.model_specs)}
        for index, model in enumerate(spec.model_specs):
            if (source_index := source_indices.get(_get_head_signature(spec, model))) is not None:
                # The output layer keeps the statistics of the new labels, and is calibrated again.
                for name in ("pooled_inputs", "branch", "frozen_branch"):
                    self._load_module(network, f"heads.{index}.{name}", f"heads.{source_index}.{name}")

    def _load_module(self, network: EndToEndNetwork, name: str, source_name: str) -> bool:
        """Copy the source's submodule into that of ``network`` if their tensors match, and return whether they do."""
        tensors = _select_module_state(network.get_trained_state(), name)
        source_tensors = _select_module_state(self._state, source_name)
        if {key: value.shape for key, value in tensors.items()} != {k: v.shape for k, v in source_tensors.items()}:
            return False
        for key, tensor in tensors.items():
            tensor.copy_(source_tensors[key])
        return True


def _select_module_state(state: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): tensor for key, tensor in state.items() if key.startswith(f"{name}.")}


def _get_signature(shape: FeatureShape) -> Hashable:
    return shape.kind, shape.layer, shape.fingerprint


def _get_head_signature(spec: EnsembleSpec, model: ModelSpec) -> Hashable:
    inputs = tuple(_get_signature(feature_slice.feature) for feature_slice in spec.get_feature_slices(model))
    return spec.get_target(model.target), inputs
