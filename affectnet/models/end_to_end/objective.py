"""The training objective of an end-to-end member: augmentation, speaker normalisation and the targets' losses."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from affectnet.data.augmentation import Augmentation
from affectnet.data.centering import PRIOR_ROW_COUNT
from affectnet.data.feature_store import FeatureStore
from affectnet.data.sequences.dataset import LabeledRows, SequenceBatch, encode_corpora, select_rows
from affectnet.data.sequences.sources import SequenceInput
from affectnet.data.stacked_batches import UNCENTERED_ROW_INTERVAL, subtract_speaker_offsets
from affectnet.data.targets import Target
from affectnet.data.validation import uses_within_speaker_training
from affectnet.models.end_to_end.augmentation import DEFAULT_AUGMENTATION, WaveformAugmentation
from affectnet.models.end_to_end.losses import MaskedLoss, create_class_mask
from affectnet.models.end_to_end.network import EndToEndNetwork, split_embeddings

# A running mean covers about this many of the latest rows, so that it follows the encoder as it trains.
GROUP_MEAN_SPAN, GLOBAL_MEAN_SPAN = 32, 256


def select_augmentation(
    network: EndToEndNetwork, setting: bool | str, data_setting: Augmentation
) -> Augmentation | None:
    """Resolve ``model.augment`` and ``data.augment`` to the transforms of the waveforms, or None."""
    speech_encoders = [encoder for encoder in network.encoders.values() if encoder.max_samples]
    if setting is False or not speech_encoders:
        return None
    if data_setting.enabled:
        return data_setting
    # With frozen blocks, augmentation would prevent their caching.
    is_fully_trainable = all(not encoder.frozen_blocks for encoder in speech_encoders)
    return DEFAULT_AUGMENTATION if setting is True or is_fully_trainable else None


class TrainingObjective(nn.Module):
    """Computes the losses of a training batch. It has no parameters, and is discarded when its member is trained.

    Args:
        network: The member. It is not a submodule.
        store: The member's features, labels and folds.
        settings: The model's hyperparameters.
    """

    def __init__(self, network: EndToEndNetwork, store: FeatureStore, settings: Mapping[str, Any]) -> None:
        super().__init__()
        validated = store.validated_corpus
        augmentation = select_augmentation(network, settings["augment"], validated.settings.augment)
        self.augmentation = augmentation and WaveformAugmentation(augmentation)

        corpora, training_rows = encode_corpora(store), select_rows(store, network.fold_seed, "train")
        self.losses_by_target: dict[Target, MaskedLoss] = {}
        for target in network.heads_by_target:
            values = validated.corpus.get_target_values(target.name, soft=True)
            class_mask = create_class_mask(target, values, corpora, training_rows) if target.classes else None
            self.losses_by_target[target] = MaskedLoss(target, settings, class_mask)
        self.losses = nn.ModuleList(self.losses_by_target.values())

        self._within_speaker_targets = {
            target for target in network.heads_by_target if uses_within_speaker_training(validated, target.name)
        }
        width = len(network.embedding_mean)
        self.centering = self.speaker_centering = None
        if store.source.offsets and width:
            self.centering = RunningGroupMeans(store.source.offsets.group_indices, width)
        if self._within_speaker_targets and (speaker_means := store.speaker_means):
            self.speaker_centering = RunningGroupMeans(speaker_means.group_indices.numpy(), width)
            self._speaker_means = speaker_means
            self.register_buffer("feature_mean", speaker_means.compute_mean(training_rows), persistent=False)

    def forward(self, network: EndToEndNetwork, batch: SequenceBatch) -> dict[Target, Tensor]:
        """Return each target's losses [branches]: that of the end-to-end branch, and that of any frozen branch."""
        rows, random_rows = batch.rows, batch.random_rows
        assert rows is not None and random_rows is not None, "The batch is not a training batch."
        embeddings = network.embed({name: self._augment(inputs) for name, inputs in batch.sequences.items()})
        values = torch.cat([rows.features[:, :0], *embeddings.values()], dim=1)
        if self.centering:
            values = values - self.centering(values, rows.row_indices, network.embedding_mean)

        # The embeddings, the features and the random rows' features, without and with within-speaker training.
        inputs = {False: (values, rows.features, random_rows.features)}
        if self.speaker_centering:
            features, is_centered = self._subtract_speaker_offsets(rows)
            offsets = self.speaker_centering(values, rows.row_indices, network.embedding_mean)
            inputs[True] = values - is_centered * offsets, features, self._subtract_speaker_offsets(random_rows)[0]

        losses = {}
        for target, head in network.heads_by_target.items():
            target_values, features, random_features = inputs[target in self._within_speaker_targets]
            embeddings = network.standardize_embeddings(split_embeddings(target_values, network.trunk.embedding_widths))
            branches = [(head.predict_end_to_end(embeddings, features), rows)]
            if head.frozen_branch:
                branches.append((head.predict_frozen(random_features), random_rows))
            compute_loss = partial(self.losses_by_target[target], head.output_layer)
            losses[target] = torch.cat(
                [compute_loss(outputs, sample.labels[target.name], sample.row_indices) for outputs, sample in branches]
            )
        return losses

    def _augment(self, inputs: SequenceInput) -> SequenceInput:
        if inputs.kind != "waveforms" or not self.augmentation:
            return inputs
        with torch.no_grad(), torch.autocast(inputs.padded.values.device.type, enabled=False):
            return inputs._replace(padded=self.augmentation(inputs.padded))

    def _subtract_speaker_offsets(self, rows: LabeledRows) -> tuple[Tensor, Tensor]:
        """Return the pooled features with most rows centred on their speaker, and the mask [batch, 1] of those rows."""
        indices, speaker_means = rows.row_indices.cpu(), self._speaker_means
        weights = speaker_means.weights[indices, None] * (torch.rand(len(indices), 1) * UNCENTERED_ROW_INTERVAL >= 1)
        means = speaker_means.means[speaker_means.group_indices[indices]]
        features = subtract_speaker_offsets(rows.features, means, self.get_buffer("feature_mean"), weights)
        return features, (weights > 0).to(features.device)


class RunningGroupMeans(nn.Module):
    """The running mean of each speaker's or corpus's embeddings, which change as the encoders train.

    Args:
        group_indices: The group of each manifest row.
        width: The width of the embeddings.
    """

    group_indices: Tensor
    offsets: Tensor
    counts: Tensor

    def __init__(self, group_indices: np.ndarray, width: int) -> None:
        super().__init__()
        self.register_buffer("group_indices", torch.tensor(group_indices), persistent=False)
        group_sizes = torch.from_numpy(np.bincount(group_indices)).float()
        self.register_buffer("group_sizes", group_sizes, persistent=False)
        # The means are relative to the global mean, so a drift that all groups share does not make them stale.
        self.register_buffer("offsets", torch.zeros(len(group_sizes), width))
        self.register_buffer("counts", torch.zeros(len(group_sizes)))

    @torch.no_grad()
    def forward(self, embeddings: Tensor, row_indices: Tensor, global_mean: Tensor) -> Tensor:
        """Return each row's shrunken group offset [batch, width], and then update it and ``global_mean`` in place."""
        groups = self.group_indices[row_indices]
        counts = self.counts.minimum(self.get_buffer("group_sizes"))[groups, None]
        offsets = self.offsets[groups] * counts / (counts + PRIOR_ROW_COUNT)

        batch_counts = torch.zeros_like(self.counts).index_add_(0, groups, torch.ones_like(counts[:, 0]))
        self.counts += batch_counts
        spans = self.counts.clamp(max=GROUP_MEAN_SPAN).maximum(batch_counts)[groups, None]
        self.offsets.index_add_(0, groups, (embeddings - global_mean - self.offsets[groups]) / spans)
        global_mean.lerp_(embeddings.mean(0), min(1.0, len(embeddings) / GLOBAL_MEAN_SPAN))
        return offsets
