"""The members of a model that affectnet 0.5.0 to 0.7.0 fine-tuned, which can be evaluated but not trained.

Those releases trained an ``AffectModel`` on frozen features, and then LoRA adapters for each of its members.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, override

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from affectnet.data.sequences.sources import SequenceInput
from affectnet.data.spec import EnsembleSpec, FoldSeed
from affectnet.data.targets import Target
from affectnet.features import Feature, SpeechEncoder
from affectnet.features.encoder import Encoder
from affectnet.features.pipeline.config import get_trainable_encoders
from affectnet.features.pooling import pool_positions
from affectnet.models.checkpoint_validation import find_learned_columns
from affectnet.models.end_to_end.encoders import TrainableEncoder
from affectnet.models.end_to_end.network import LearnedWeight, MemberNetwork
from affectnet.models.stacked.network import StackedNetwork, build_networks
from affectnet.runs.schemas import StoredMember
from affectnet.runtime.tensors import PaddedSequences


class BlockOutputEncoder(TrainableEncoder):
    """An encoder with LoRA that pools the output of every trainable block, whichever layer its feature selects."""

    def __init__(self, feature: Encoder, lora_rank: int) -> None:
        super().__init__(feature, lora_rank)
        self._selects_all_layers = True
        self._includes_std = isinstance(feature, SpeechEncoder) and feature.pooling == "mean_std"
        self._frame_dtype = torch.float32 if feature.precision == "full" else torch.bfloat16

    def pool_blocks(self, frozen: PaddedSequences, round_inputs: bool) -> Tensor:
        """Map the result of ``encode_frozen`` to [batch, trainable blocks, pooled width].

        Args:
            frozen: The frozen layers.
            round_inputs: Round the first block's input as in the cache that the adapters were trained on.
        """
        block_inputs = frozen.values[:, :, -1:]
        layers = self(frozen._replace(values=block_inputs.to(self._frame_dtype) if round_inputs else block_inputs))
        mask = frozen.create_mask()
        return torch.stack([pool_positions(layer, mask, self._includes_std) for layer in layers[1:]], dim=1)


class TwoStageNetwork(MemberNetwork):
    """A stacked network of one member for each target. The embeddings are what the adapters add to its inputs.

    Args:
        spec: The features and the targets.
        member: The member's entry in the checkpoint.
        encoders: The encoders of the fine-tuned features by name, whose adapters are zero. All members share them.
        settings: The model's hyperparameters.
        state_keys: The keys of the member's stored tensors. A target that fine-tuning did not improve has no adapters.
    """

    def __init__(
        self,
        spec: EnsembleSpec,
        member: StoredMember,
        encoders: Mapping[str, BlockOutputEncoder],
        settings: Mapping[str, Any],
        state_keys: Collection[str],
    ) -> None:
        super().__init__()
        self.fold_seed = FoldSeed(member["seed"], member["fold"], member["repeat"])
        self._spec, self._member, self._encoders = spec, member, dict(encoders)
        self.pretrained_encoders = nn.ModuleList(encoders.values())
        self.stacks = nn.ModuleList(
            build_networks(replace(spec, fold_seeds=(self.fold_seed,)), _get_stacked_settings(settings, member))
        )
        self._feature_indices = {shape.name: index for index, shape in enumerate(spec.features)}
        # By the index of the target and that of the feature.
        self.adapted_encoders = nn.ModuleDict()
        for name, encoder in encoders.items():
            for key in self._list_encoder_keys(name):
                if any(state_key.startswith(f"adapted_encoders.{key}.") for state_key in state_keys):
                    self.adapted_encoders[key] = encoder.clone_untrained()

        self.max_lengths = {name: encoder.max_samples for name, encoder in encoders.items()}
        self.output_layers = {head.target: head.output_layer for head in self._heads}
        self.trained_keys = [
            key
            for key, tensor in self.state_dict(keep_vars=True).items()
            if key.startswith("stacks.") or (key.startswith("adapted_encoders.") and tensor.requires_grad)
        ]

    @property
    @override
    def encoders(self) -> dict[str, TrainableEncoder]:
        return dict(self._encoders)

    @property
    @override
    def pooled_names(self) -> set[str]:
        return self._spec.input_names

    @property
    def _heads(self) -> list[StackedNetwork]:
        return cast(list[StackedNetwork], list(self.stacks))

    def _list_encoder_keys(self, feature_name: str) -> list[str]:
        return [f"{index}_{self._feature_indices[feature_name]}" for index in range(len(self.stacks))]

    @override
    def to_dict(self) -> StoredMember:
        return self._member

    @override
    def embed(self, sequences: Mapping[str, SequenceInput]) -> dict[str, Tensor]:
        """Return the adapted minus the frozen pooled layers [batch, targets * blocks * width], by feature name."""
        embeddings = {}
        for name, encoder in self._encoders.items():
            inputs, depth = sequences[name], self._spec.features[self._feature_indices[name]].depth
            frozen = inputs.padded if inputs.kind == "hidden_states" else encoder.encode_frozen(inputs.padded)
            frozen_layers = encoder.pool_blocks(frozen, round_inputs=False)
            differences = []
            for key in self._list_encoder_keys(name):
                if key in self.adapted_encoders:
                    adapted = cast(BlockOutputEncoder, self.adapted_encoders[key])
                    differences.append(adapted.pool_blocks(frozen, round_inputs=True) - frozen_layers[:, -depth:])
                else:
                    differences.append(torch.zeros_like(frozen_layers))
            embeddings[name] = torch.stack(differences, dim=1).flatten(1)
        return embeddings

    @override
    def predict_outputs(self, embeddings: Mapping[str, Tensor], features: Tensor) -> dict[Target, Tensor]:
        outputs = {}
        for index, head in enumerate(self._heads):
            (feature_slices,) = head.feature_slices
            inputs = features[:, np.concatenate([feature_slice.columns for feature_slice in feature_slices])]
            stop = 0
            for feature_slice in feature_slices:
                stop += feature_slice.columns.size
                if (name := feature_slice.feature.name) in embeddings:
                    # The difference ends with the feature's columns. If the feature has fewer layers than adapted
                    # blocks, it extends into the preceding columns, and the head was trained on that.
                    difference = embeddings[name].chunk(len(self.stacks), 1)[index]
                    inputs = inputs + F.pad(difference, (stop - difference.shape[1], inputs.shape[1] - stop))
            outputs[head.target] = head(inputs[None])[0]
        return outputs

    @override
    def get_training_means(self) -> dict[str, Tensor]:
        return {}  # The differences are added to features that are already centred.

    @override
    def find_learned_columns(self) -> dict[str, set[str]]:
        return find_learned_columns(self._spec, self.get_trained_state())

    @override
    def iter_learned_weights(self) -> Iterator[LearnedWeight]:
        for head in self._heads:
            for weight in head.iter_fusion_weights(0):
                yield head.target.name, *weight


def create_two_stage_networks(
    spec: EnsembleSpec,
    features: Mapping[str, Feature],
    settings: Mapping[str, Any],
    members: Sequence[StoredMember],
    states: Sequence[Mapping[str, Tensor]],
) -> list[TwoStageNetwork]:
    """Return an untrained network for each of ``members``, with the adapters that its entry of ``states`` has."""
    with torch.inference_mode(False), torch.random.fork_rng([]):
        encoders = {
            name: BlockOutputEncoder(feature, settings["lora_rank"])
            for name, feature in get_trainable_encoders(features).items()
            if name in spec.input_names
        }
        pairs = zip(members, states, strict=True)
        return [TwoStageNetwork(spec, member, encoders, settings, state) for member, state in pairs]


def _get_stacked_settings(settings: Mapping[str, Any], member: StoredMember) -> dict[str, Any]:
    """Return the hyperparameters of the ``AffectModel`` that the heads come from."""
    head = member["two_stage"]
    return {
        **settings,
        "fusion": "concatenate" if head["concatenates"] else settings["fusion"],
        "hidden": "tapered" if head["is_tapered"] else settings["hidden"],
        "batch_norm": head["batch_norm"],
        "standardize": head["standardize"],
        "robust_scaling": head["robust_scaling"],
        "standardize_targets": True,  # Only training reads it.
    }
