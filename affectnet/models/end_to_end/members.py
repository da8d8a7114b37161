"""The members of an end-to-end model in a checkpoint."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from affectnet.data.spec import FoldSeed
from affectnet.errors import InputError
from affectnet.features import Feature, FrameTable, SpeechEncoder, TextEncoder
from affectnet.features.pipeline.config import deserialize_components
from affectnet.models.checkpoint_validation import read_ensemble_spec
from affectnet.models.end_to_end.network import MemberNetwork, NetworkFactory
from affectnet.models.end_to_end.prior import Prior
from affectnet.models.end_to_end.two_stage import create_two_stage_networks
from affectnet.models.ensemble import select_members
from affectnet.runs.checkpoints import DATA_KEY, MEMBERS_KEY, METADATA_KEY
from affectnet.runs.schemas import PIPELINE_KEY

# The prefix of the members' tensors in a state_dict.
NETWORKS_KEY = "networks"


def merge_member_states(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Convert each member's trained state to the entries of a checkpoint's ``state_dict``."""
    return {
        f"{NETWORKS_KEY}.{index}.{key}": tensor for index, state in enumerate(states) for key, tensor in state.items()
    }


def get_member_state(state_dict: Mapping[str, Tensor], index: int) -> dict[str, Tensor]:
    """Return the trained state of the member at ``index``, from a checkpoint's ``state_dict``."""
    prefix = f"{NETWORKS_KEY}.{index}."
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}


def get_bounds(networks: Sequence[MemberNetwork]) -> dict[str, tuple[float, float]]:
    """Return the range within which the members clip each rating, by target name."""
    bounds = {}
    for target in networks[0].output_layers:
        if not target.classes:
            values = torch.cat([network.output_layers[target].get_buffer("bounds") for network in networks])
            bounds[target.name] = float(values.min()), float(values.max())
    return bounds


def find_learned_columns(networks: Sequence[MemberNetwork]) -> dict[str, set[str]]:
    """Return, by feature, the columns of the user's tables that had values in some member's training rows."""
    learned_columns: dict[str, set[str]] = {}
    for network in networks:
        for name, columns in network.find_learned_columns().items():
            learned_columns.setdefault(name, set()).update(columns)
    return learned_columns


def read_sequence_features(checkpoint: Mapping[str, Any]) -> dict[str, Feature]:
    """Rebuild a checkpoint's encoders and frame tables, without its other features, which may need trust."""
    class_names = {feature_class.stored_name for feature_class in (SpeechEncoder, TextEncoder, FrameTable)}
    entries = json.loads(checkpoint[DATA_KEY][PIPELINE_KEY])["features"]
    # The pretrained models of an export are never loaded through these features, so its links are not followed.
    selected = {name: entry | {"linked": False} for name, entry in entries.items() if entry["class"] in class_names}
    return deserialize_components(json.dumps({"features": selected, "steps": {}}), trust=False)[0]


def require_same_context_turns(checkpoint: Mapping[str, Any], features: Mapping[str, Feature]) -> None:
    """Raise ``InputError`` if a text encoder reads another number of earlier turns than it was trained with."""
    for name, entry in json.loads(checkpoint[DATA_KEY][PIPELINE_KEY])["features"].items():
        feature, trained_count = features.get(name), entry["arguments"].get("context_turns", 0)
        if isinstance(feature, TextEncoder) and feature.context_turns != trained_count:
            raise InputError(
                f"The checkpoint has context_turns={trained_count} for {name!r}, but data.features has "
                f"{feature.context_turns}. Use the config.yaml of its run."
            )


def load_networks(
    checkpoint: Mapping[str, Any], features: Mapping[str, Feature], fold: int | None = None
) -> list[MemberNetwork]:
    """Build the trained members of a checkpoint or an export, in evaluation mode on the CPU.

    Args:
        checkpoint: The result of ``load_checkpoint``. The caller must have checked that its components are trusted.
        features: The features by name, from which the pretrained weights are loaded.
        fold: Build only the members of this fold.
    """
    spec, settings = read_ensemble_spec(checkpoint), checkpoint["hyper_parameters"]
    all_members = checkpoint[METADATA_KEY][MEMBERS_KEY]
    indices = select_members([FoldSeed.from_dict(member) for member in all_members], fold)
    members = [all_members[index] for index in indices]
    states = [get_member_state(checkpoint["state_dict"], index) for index in indices]
    networks: list[MemberNetwork]
    if "two_stage" in members[0]:
        networks = [*create_two_stage_networks(spec, features, settings, members, states)]
    else:
        factory = NetworkFactory(spec, features, settings)
        networks = [
            factory.create_network(
                FoldSeed.from_dict(member), Prior(member["prior"], spec) if "prior" in member else None
            )
            for member in members
        ]
    for network, state in zip(networks, states, strict=True):
        shapes = {key: tensor.shape for key, tensor in network.get_trained_state().items()}
        if shapes != {key: tensor.shape for key, tensor in state.items()}:
            raise InputError(
                "The checkpoint was trained with other encoders, trainable_layers or model settings than the config's. "
                "Use the config.yaml of its run."
            )
        network.eval().load_trained_state(state)
    return networks
