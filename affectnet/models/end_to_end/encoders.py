"""A pretrained speech or text encoder whose top blocks are trainable."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Self, override

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from affectnet.errors import InputError
from affectnet.features.encoder import Encoder
from affectnet.features.speech_encoder import SpeechEncoder
from affectnet.features.text_encoder import BLOCK_PATHS, TextEncoder
from affectnet.models.end_to_end.architectures.base import Architecture
from affectnet.models.end_to_end.architectures.speech import SPEECH_ARCHITECTURES
from affectnet.models.end_to_end.architectures.text import TEXT_ARCHITECTURES
from affectnet.models.end_to_end.packing import Packing
from affectnet.runtime.tensors import PaddedSequences, create_length_mask

# A block saves about this many hidden states, and this many attention matrices if they are not fused, for its backward.
SAVED_HIDDEN_STATES = 20
SAVED_ATTENTION_MATRICES = 3
# Larger activations are recomputed in the backward pass, which takes about a third longer.
MAX_ACTIVATION_BYTES = 4 * 2**30
MAX_ACTIVATION_CUDA_FRACTION = 0.3


class TrainableEncoder(nn.Module):
    """An encoder in two stages: ``encode_frozen`` runs all that is frozen, and ``forward`` runs the trainable blocks.

    The convolutions, the embeddings and the final norm are always frozen. An input's hidden states do not depend on
    its batch. The trained tensors are the parameters with ``requires_grad``, which are all in ``blocks``.

    Args:
        feature: The model, its ``layer`` and its ``trainable_layers``. The weights are loaded on the CPU in float32.
        lora_rank: The rank of the adapters on the trainable blocks' linear layers, or 0 to train the whole blocks.

    Attributes:
        width: The size of a hidden state.
        layer_count: The number of layers that ``forward`` returns.
        block_count: The number of trainable blocks.
        frozen_layer_count: The number of layers that ``encode_frozen`` returns.
        max_samples: The longest waveform of one forward pass, or None for text.
        frozen_parameter_count: The number of parameters in the frozen blocks.
        block_parameter_count: The number of pretrained parameters in the trainable blocks, without adapters.
    """

    def __init__(self, feature: Encoder, lora_rank: int = 0) -> None:
        super().__init__()
        # Weights that are created in inference mode, as during Trainer.validate, could never be trained.
        with torch.inference_mode(False):
            self.architecture, blocks = _load_architecture(feature)
            top_layer, self.block_count = _resolve_block_range(feature, len(blocks))
            first_index = top_layer - self.block_count
            self.frozen_blocks = nn.ModuleList(blocks[:first_index])
            # A tuple is not a submodule, so these stay unchanged on the CPU, for clone_untrained.
            self._pretrained_blocks = tuple(blocks[first_index:top_layer])
            self.lora_rank = lora_rank if self.block_count else 0
            self.width: int = self.architecture.config.hidden_size
            self.blocks = self._create_trainable_blocks()
        self._selects_all_layers = feature.layer == "all"
        self._has_final_norm = top_layer == len(blocks)
        self.layer_count = top_layer + 1 if self._selects_all_layers else 1
        self.frozen_layer_count = first_index + 1 if self._selects_all_layers else 1
        self.max_samples = self.architecture.max_samples
        self.frozen_parameter_count = _count_parameters(self.frozen_blocks)
        self.block_parameter_count = _count_parameters(self._pretrained_blocks)
        self.train()

    @override
    def train(self, mode: bool = True) -> Self:
        """Set the mode of the trainable blocks. The frozen modules always stay in evaluation mode."""
        super().train(mode)
        self.architecture.eval()
        self.frozen_blocks.eval()
        return self

    def count_positions(self, length: int) -> int:
        """Return the number of hidden states of an input of ``length`` samples or tokens."""
        return self.architecture.count_positions(length)

    @torch.no_grad()
    def encode_frozen(self, inputs: PaddedSequences) -> PaddedSequences:
        """Map waveforms [batch, samples] or token ids [batch, tokens] to [batch, positions, frozen layers, width].

        The last of these layers is the input of the first trainable block.
        """
        lengths = list(map(self.count_positions, inputs.lengths))
        embeddings = self.architecture.embed(inputs)
        mask = _create_padding_mask(lengths, embeddings)
        layers = torch.stack(self._select_layers(self._run_blocks(self.frozen_blocks, 0, embeddings, mask)), dim=2)
        return PaddedSequences(layers if mask is None else layers.masked_fill_(~mask[..., None, None], 0), lengths)

    @override
    def forward(self, frozen: PaddedSequences) -> list[Tensor]:
        """Map the result of ``encode_frozen`` to the selected layers, each of shape [batch, positions, width].

        The padded positions have arbitrary finite values.
        """
        *lower_layers, hidden_states = frozen.values.float().unbind(2)
        mask = _create_padding_mask(frozen.lengths, hidden_states)
        return lower_layers + self._run_trainable_blocks(hidden_states.contiguous(), mask)

    def forward_for_tracing(self, values: Tensor) -> list[Tensor]:
        """Map one waveform [samples] or text [tokens] to the selected layers, each of shape [1, positions, width].

        ONNX supports the operations for any length. The caller splits long waveforms and truncates long texts.
        """
        embeddings = self.architecture.embed_for_tracing(values)
        *lower_layers, hidden_states = self._select_layers(self._run_blocks(self.frozen_blocks, 0, embeddings, None))
        return lower_layers + self._run_trainable_blocks(hidden_states, None)

    def clone_untrained(self) -> Self:
        """Return an encoder on the same device that shares the frozen tensors, and has the pretrained blocks."""
        shared = [self.architecture, self.frozen_blocks, self._pretrained_blocks, self.blocks]
        clone = copy.deepcopy(self, {id(part): part for part in shared})
        with torch.inference_mode(False):
            clone.blocks = self._create_trainable_blocks()
        return clone.train(self.training)

    def _create_trainable_blocks(self) -> nn.ModuleList:
        """Copy the pretrained blocks to this module's device. With LoRA, the copies share their parameters."""
        device = next(self.architecture.parameters()).device
        pretrained = nn.ModuleList(self._pretrained_blocks)
        if not self.lora_rank:
            return copy.deepcopy(pretrained).to(device).requires_grad_()
        # Importing peft takes seconds.
        from affectnet.models.end_to_end.lora import add_adapters, find_called_linears

        blocks = copy.deepcopy(pretrained, {id(weight): weight for weight in pretrained.parameters()}).to(device)
        trial_input = torch.zeros(1, 2, self.width, device=device)
        trial_pass = self._run_blocks(blocks, len(self.frozen_blocks), trial_input, None)
        add_adapters(blocks, find_called_linears(blocks, partial(list, trial_pass)), self.lora_rank)
        return blocks

    def _run_trainable_blocks(self, hidden_states: Tensor, mask: Tensor | None) -> list[Tensor]:
        is_recomputed = self.training and torch.is_grad_enabled() and self._exceeds_memory_budget(hidden_states)
        all_layers = self._run_blocks(self.blocks, len(self.frozen_blocks), hidden_states, mask, is_recomputed)
        *layers, top_layer = self._select_layers(all_layers)
        return [*layers, self.architecture.final_norm(top_layer) if self._has_final_norm else top_layer]

    def _run_blocks(
        self,
        blocks: nn.ModuleList,
        first_index: int,
        hidden_states: Tensor,
        mask: Tensor | None,
        is_recomputed: bool = False,
    ) -> Iterator[Tensor]:
        """Yield ``hidden_states``, and then the output of each block."""
        yield hidden_states
        if not blocks:
            return
        arguments, packing = self.architecture.create_block_arguments(hidden_states, mask), None
        # A CPU's time is proportional to the positions. A GPU would wait for the indices, and launch more kernels.
        if mask is not None and mask.is_cpu and self.architecture.supports_packing:
            arguments["attention_mask"] = packing = Packing(mask)
            hidden_states = packing.pack(hidden_states)
        for index, block in enumerate(blocks, first_index):
            run_block = partial(self.architecture.run_block, block, index, arguments=arguments)
            if is_recomputed:
                run_block = partial(checkpoint, run_block, use_reentrant=False)
            hidden_states = run_block(hidden_states)
            yield packing.unpack(hidden_states) if packing else hidden_states

    def _select_layers(self, layers: Iterator[Tensor]) -> list[Tensor]:
        return list(deque(layers, maxlen=None if self._selects_all_layers else 1))

    def _exceeds_memory_budget(self, hidden_states: Tensor) -> bool:
        """Estimate whether the activations that the trainable blocks save for the backward pass are too large."""
        config, device = self.architecture.config, hidden_states.device
        batch_size, position_count, width = hidden_states.shape
        values_per_position = SAVED_HIDDEN_STATES * width
        # The CPU's fused attention does not support dropout.
        if device.type != "cuda" or not config._attn_implementation.endswith("sdpa"):
            values_per_position += SAVED_ATTENTION_MATRICES * config.num_attention_heads * position_count
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
        byte_count = self.block_count * batch_size * position_count * values_per_position * dtype.itemsize
        if device.type == "cuda":
            return byte_count > MAX_ACTIVATION_CUDA_FRACTION * torch.cuda.get_device_properties(device).total_memory
        return byte_count > MAX_ACTIVATION_BYTES


def _load_architecture(feature: Encoder) -> tuple[Architecture, list[nn.Module]]:
    """Load the network of ``feature``, and return its blocks apart from all else."""
    architecture: Architecture
    if isinstance(feature, SpeechEncoder):
        if feature.full_window:
            raise InputError(f"EndToEndModel runs {feature.model} on unpadded clips. Remove full_window.")
        network, preprocessor = feature.load_network_and_preprocessor()
        architecture = SPEECH_ARCHITECTURES[network.config.model_type](network, preprocessor)
        block_path = "encoder.layers"
    else:
        assert isinstance(feature, TextEncoder)
        network = feature.load_network()
        if (model_type := network.config.model_type) not in TEXT_ARCHITECTURES:
            raise InputError(
                f"{feature.model} is a {model_type} model, which cannot be fine-tuned. Remove trainable_layers and "
                f"context_turns, or choose one of these architectures: {', '.join(TEXT_ARCHITECTURES)}."
            )
        architecture = TEXT_ARCHITECTURES[model_type](network)
        block_path = BLOCK_PATHS[model_type]
    feature.validate_truncation(network)
    blocks = list(network.get_submodule(block_path))
    network.set_submodule(block_path, nn.ModuleList())  # The architecture may keep the parent module.
    return architecture, blocks


def _resolve_block_range(feature: Encoder, available_count: int) -> tuple[int, int]:
    """Return the highest selected layer and the number of trainable blocks below it."""
    top_layer = feature.layer if isinstance(feature.layer, int) else available_count
    if top_layer > available_count:
        raise InputError(f"{feature.model} has no layer {top_layer}. Choose 0 to {available_count}, last or all.")
    block_count = top_layer if feature.trainable_layers == "all" else feature.trainable_layers
    if block_count > top_layer:
        raise InputError(
            f"{feature.model} has {top_layer} blocks up to the chosen layer, so it cannot have {block_count} "
            "trainable_layers. Lower that, or choose a higher layer."
        )
    return top_layer, block_count


def _create_padding_mask(lengths: list[int], hidden_states: Tensor) -> Tensor | None:
    """Return the mask [batch, positions], or None without padding, which allows the fastest attention kernels."""
    size = hidden_states.shape[1]
    return None if min(lengths) == size else create_length_mask(lengths, size, hidden_states.device)


def _count_parameters(modules: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for weight in chain.from_iterable(module.parameters() for module in modules))
