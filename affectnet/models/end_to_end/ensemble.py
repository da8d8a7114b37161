"""Prediction on new rows with the trained members of an ``EndToEndModel``."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from affectnet.data.sequences.sources import SequenceInput, SequenceSet
from affectnet.data.targets import Target
from affectnet.features import Feature
from affectnet.models.checkpoint_validation import read_ensemble_spec
from affectnet.models.end_to_end.embedding import embed_in_batches
from affectnet.models.end_to_end.heads import PooledInput
from affectnet.models.end_to_end.members import find_learned_columns, get_bounds, load_networks
from affectnet.models.end_to_end.network import MemberNetwork
from affectnet.models.end_to_end.prior import Prior
from affectnet.models.end_to_end.two_stage import TwoStageNetwork
from affectnet.models.ensemble import Ensemble, get_input_scaling
from affectnet.models.stacked.network import StackedNetwork
from affectnet.models.training_mean import InputScaling
from affectnet.runs.checkpoints import HALF_WIDTHS_KEY, METADATA_KEY

# Only this release stored the embeddings' mean without updating it after training.
INITIAL_MEANS_RELEASE = "0.8."


class EndToEndEnsemble(Ensemble):
    """The members of an ``EndToEndModel``. A feature's embedding is the concatenation of theirs.

    Args:
        checkpoint: The result of ``load_checkpoint``. The caller must have checked that its components are trusted.
        features: The features by name, from which the pretrained weights are loaded.
        fold: Use only the members of this fold. By default all members are averaged.
        device: The device of the networks.
    """

    networks: Sequence[MemberNetwork]

    def __init__(
        self, checkpoint: Mapping[str, Any], features: Mapping[str, Feature], fold: int | None, device: torch.device
    ) -> None:
        self.ensemble_spec = read_ensemble_spec(checkpoint)
        self.networks = [network.to(device) for network in load_networks(checkpoint, features, fold)]
        self.half_widths = checkpoint[METADATA_KEY][HALF_WIDTHS_KEY]
        self.pooled_names = self.networks[0].pooled_names
        self.max_lengths = self.networks[0].max_lengths
        is_affected_release = checkpoint[METADATA_KEY]["version"].startswith(INITIAL_MEANS_RELEASE)
        self.has_initial_embedding_means = is_affected_release and bool(self.networks[0].get_training_means())
        self._device = device

    @override
    def embed(self, sequences: SequenceSet) -> dict[str, Tensor]:
        rows = np.unique(sequences.window_rows)
        return embed_in_batches(self._embed_windows, sequences, rows, self._device).values

    def _embed_windows(self, sequences: Mapping[str, SequenceInput]) -> dict[str, Tensor]:
        """Run the frozen blocks, which all members share, once, and then the rest of each member."""
        inputs = dict(sequences)
        for name, encoder in self.networks[0].encoders.items():
            inputs[name] = inputs[name]._replace(
                padded=encoder.encode_frozen(inputs[name].padded), kind="hidden_states"
            )
        return concatenate_members([network.embed(inputs) for network in self.networks])

    @override
    def get_training_means(self) -> dict[str, Tensor]:
        means = concatenate_members([network.get_training_means() for network in self.networks])
        return {name: mean.cpu() for name, mean in means.items()}

    @override
    def iter_input_scalings(self) -> Iterator[InputScaling]:
        for network in self.networks:
            for module in network.modules():
                if isinstance(module, PooledInput):
                    mean, _, outlier_limit = module.moments.flatten(1)
                    yield InputScaling(module.feature_slice.columns, mean[None], outlier_limit[None])
                elif isinstance(module, Prior):
                    yield module.get_input_scaling()
                elif isinstance(module, StackedNetwork) and isinstance(network, TwoStageNetwork):
                    yield get_input_scaling(module, [0])

    @override
    def compute_outputs(self, features: Tensor, embeddings: Mapping[str, Tensor]) -> dict[Target, Tensor]:
        features = features.to(self._device)
        chunks = {name: values.to(self._device).chunk(len(self.networks), 1) for name, values in embeddings.items()}
        outputs = [
            network.predict_outputs({name: members[index] for name, members in chunks.items()}, features)
            for index, network in enumerate(self.networks)
        ]
        return {target: torch.stack([member[target] for member in outputs]) for target in outputs[0]}

    @override
    def get_bounds(self) -> dict[str, tuple[float, float]]:
        return get_bounds(self.networks)

    @override
    def find_learned_columns(self) -> dict[str, set[str]]:
        return find_learned_columns(self.networks)


def concatenate_members(embeddings: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join the members' ``embeddings`` [..., width] to [..., members * width], by feature name."""
    return {name: torch.cat([member[name] for member in embeddings], dim=-1) for name in embeddings[0]}
