"""The keys under which checkpoints store the tensors of a stacked network.

The stored keys are independent of the attribute names. After renaming an attribute, update the left-hand side of
``STORED_SEGMENTS``. Changing the right-hand side requires a checkpoint migration.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

# The key of the list of networks in a model's state_dict.
NETWORKS_KEY = "stacks"
# In state_dict keys, this segment precedes the member index and the keys of that member's module.
MEMBER_MODULES_KEY = "member_copies"
_MEMBER_KEY_PATTERN = re.compile(rf"\.{MEMBER_MODULES_KEY}\.(\d+)\.")

# The stored segment for each attribute name. Indices, and the keys inside a custom module, are stored unchanged.
STORED_SEGMENTS = {
    # StackedNetwork
    "scaler": "scaler",
    "fusion": "fusion",
    "hidden_blocks": "blocks",
    "head": "head",
    "output_layer": "output",
    # Scaler
    "mean": "mean",
    "factor": "factor",
    "offset": "offset",
    "outlier_limit": "limit",
    # Fusion
    "layer_mixes": "layer_mixes",
    "normal_scores": "normal_scores",
    "projections": "projections",
    "custom_fusion": "own",
    "modality_weights": "modality_mix",
    # WeightedSum and ModalityWeights
    "logits": "logits",
    "squared_gradient_sum": "squared_slopes",
    # NormalScores
    "knots": "knots",
    "scores": "scores",
    "slopes": "slopes",
    # StackedBlock, StackedLinear and StackedBatchNorm
    "linear": "linear",
    "norm": "norm",
    "weight": "weight",
    "bias": "bias",
    "running_mean": "running_mean",
    "running_var": "running_var",
    # PerMember
    "member_modules": MEMBER_MODULES_KEY,
    # RegressionOutput and ClassificationOutput
    "std": "deviation",
    "bounds": "range",
    "logit_factor": "logit_factor",
    "class_counts": "counts",
}
_ATTRIBUTE_NAMES = {segment: name for name, segment in STORED_SEGMENTS.items()}

# The tensors of ``StackedNetwork.preprocess``, which training does not change.
PREPROCESSING_KEY_PREFIXES = ("scaler.", "fusion.layer_mixes.", "fusion.normal_scores.")


@cache
def to_stored_key(attribute_path: str) -> str:
    """Convert the attribute path of a network's tensor to its stored key.

    Raises:
        KeyError: If an attribute is missing from ``STORED_SEGMENTS``.

    >>> to_stored_key("fusion.custom_fusion.member_modules.3.gate.bias")
    'fusion.own.member_copies.3.gate.bias'
    """
    name, separator, remainder = attribute_path.partition(".")
    segment = name if name.isdigit() else STORED_SEGMENTS[name]
    if remainder and segment != MEMBER_MODULES_KEY:
        remainder = to_stored_key(remainder)
    return segment + separator + remainder


@cache
def to_attribute_path(stored_key: str) -> str:
    """Invert ``to_stored_key``. Unknown segments are preserved, so that ``load_state_dict`` reports them."""
    segment, separator, remainder = stored_key.partition(".")
    if remainder and segment != MEMBER_MODULES_KEY:
        remainder = to_attribute_path(remainder)
    return _ATTRIBUTE_NAMES.get(segment, segment) + separator + remainder


def register_state_schema(network: nn.Module) -> None:
    """Make ``network.state_dict`` and ``network.load_state_dict`` use the stored keys."""
    network.register_state_dict_post_hook(_rename_to_stored_keys)
    network.register_load_state_dict_pre_hook(_rename_to_attribute_paths)


def _rename_to_stored_keys(network: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename_keys(state_dict, prefix, to_stored_key)


def _rename_to_attribute_paths(network: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename_keys(state_dict, prefix, to_attribute_path)


def _rename_keys(state_dict: dict[str, Any], prefix: str, convert_key: Callable[[str], str]) -> None:
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[prefix + convert_key(key.removeprefix(prefix))] = state_dict.pop(key)


def get_member_index(state_key: str) -> int | None:
    """Return the member whose custom module holds ``state_key``, or None for a tensor with a member dimension."""
    match = _MEMBER_KEY_PATTERN.search(state_key)
    return int(match[1]) if match else None
