"""Whisper's encoder for int8 inference, read directly from the model's safetensors file.

It computes what transformers does. It reads neither the decoder nor unused blocks, joins the attention projections
into one product, and saves the seconds that importing transformers' model classes takes.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from affectnet.io.downloads import CONFIG_FILE, find_optional_file
from affectnet.io.pretrained import load_model_json, wrap_model_errors

WEIGHTS_FILE = "model.safetensors"


class WhisperBlock(nn.Module):
    """A frozen pre-norm transformer block. Its weights have transformers' names, apart from ``qkv_proj``."""

    def __init__(self, width: int, feed_forward_width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = nn.ModuleDict({"qkv_proj": nn.Linear(width, 3 * width), "out_proj": nn.Linear(width, width)})
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, feed_forward_width)
        self.fc2 = nn.Linear(feed_forward_width, width)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Map ``hidden_states`` [clips, frames, width] to the same shape, under an additive ``attention_mask``."""
        projections = self.self_attn["qkv_proj"](self.self_attn_layer_norm(hidden_states))
        queries, keys, values = projections.unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, attention_mask)
        hidden_states = self.self_attn["out_proj"](attended.transpose(1, 2).flatten(2)).add_(hidden_states)
        activations = torch.ops.aten.gelu_(self.fc1(self.final_layer_norm(hidden_states)))
        return self.fc2(activations).add_(hidden_states)


class WhisperNetwork(nn.Module):
    """The encoder of a ``WhisperModel``, with the same attributes.

    Args:
        config: The contents of the model's config.json.
        block_count: The number of leading blocks to build.
    """

    def __init__(self, config: dict[str, Any], block_count: int) -> None:
        super().__init__()
        self.config = SimpleNamespace(**config)
        width = config["d_model"]
        block_sizes = width, config["encoder_ffn_dim"], config["encoder_attention_heads"]
        blocks: list[nn.Module] = [WhisperBlock(*block_sizes) for _ in range(block_count)]
        if block_count < config["encoder_layers"]:
            blocks.append(nn.Identity())  # LayerPooler pools the input of this block, and ends the pass.
        self.encoder = nn.ModuleDict(
            {
                "conv1": nn.Conv1d(config["num_mel_bins"], width, 3, padding=1),
                "conv2": nn.Conv1d(width, width, 3, stride=2, padding=1),
                # Random initialisation on the meta device would import torch._dynamo.
                "embed_positions": nn.Embedding.from_pretrained(torch.empty(config["max_source_positions"], width)),
                "layers": nn.ModuleList(blocks),
                "layer_norm": nn.LayerNorm(width),
            }
        )


def load_whisper_network(model: str, commit: str | None, max_layer: int | None) -> WhisperNetwork | None:
    """Load the encoder of ``model`` up to ``max_layer`` in float32.

    Returns:
        None unless it is a standard Whisper model in one safetensors file. transformers loads or rejects any other.
    """
    config = load_model_json(model, commit, CONFIG_FILE)
    if (config.get("model_type"), config.get("activation_function")) != ("whisper", "gelu"):
        return None
    with wrap_model_errors(model):
        if not (weights_path := find_optional_file(model, commit, WEIGHTS_FILE)):
            return None
        try:
            total_block_count = config["encoder_layers"]
            block_count = total_block_count if max_layer is None else min(max_layer, total_block_count)
            with torch.device("meta"):
                network = WhisperNetwork(config, block_count)
            network.load_state_dict(_read_encoder_weights(str(weights_path), block_count), assign=True)
        except (KeyError, RuntimeError):  # A setting or a weight is missing, unexpected or has another shape.
            return None
    return network.eval().requires_grad_(False)


def _read_encoder_weights(weights_path: str, block_count: int) -> dict[str, Tensor]:
    """Return the float32 state dict of a ``WhisperNetwork`` with ``block_count`` blocks."""
    weights = {}
    with safe_open(weights_path, "pt") as file:
        for stored_name in file.keys():  # noqa: SIM118
            name = stored_name.removeprefix("model.")
            is_unused_block = name.startswith("encoder.layers.") and int(name.split(".")[2]) >= block_count
            if name.startswith("encoder.") and not is_unused_block:
                weights[name] = file.get_tensor(stored_name).float()
    for index in range(block_count):
        prefix = f"encoder.layers.{index}.self_attn"
        weights[f"{prefix}.k_proj.bias"] = torch.zeros_like(weights[f"{prefix}.q_proj.bias"])  # Whisper has none.
        for kind in ("weight", "bias"):
            parts = [weights.pop(f"{prefix}.{projection}_proj.{kind}") for projection in "qkv"]
            weights[f"{prefix}.qkv_proj.{kind}"] = torch.cat(parts)
    return weights
