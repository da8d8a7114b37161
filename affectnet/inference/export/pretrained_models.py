"""Saving of a pretrained model into an export, without the weights that its components never use."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from affectnet.derive import Demucs, Rewrite, Whisper
from affectnet.errors import InputError
from affectnet.features import SpeechEncoder, TextClassifier, TextEncoder
from affectnet.features.text_encoder import BLOCK_PATHS
from affectnet.inference.export.contents import PretrainedModel
from affectnet.io.downloads import CONFIG_FILE, find_optional_file
from affectnet.io.pretrained import (
    GENERATION_CONFIG_FILE,
    OPTIONAL_WEIGHTS,
    TRUNCATION_KEY,
    is_truncated_weight,
    load_frozen_model,
    load_model_json,
    load_preprocessor,
    load_tokenizer,
)
from affectnet.runs.exports import (
    PRETRAINED_CONFIG_FILES,
    PRETRAINED_WEIGHTS_FILE,
    is_allowed_model_file,
    is_unsafe_config_key,
)
from affectnet.runtime.inference import LARGE_MODEL_PARAMETER_COUNT

# The components that need a model with its decoder or head, and the transformers class that loads it.
AUTO_CLASS_NAMES: dict[type, str] = {
    Whisper: "AutoModelForSpeechSeq2Seq",
    Rewrite: "AutoModelForCausalLM",
    TextClassifier: "AutoModelForSequenceClassification",
}


def save_pretrained_model(model: PretrainedModel, export_directory: Path) -> None:
    """Write the weights, configs, tokenizer and licence of ``model`` to its subdirectory of ``export_directory``."""
    directory = export_directory / model.directory
    directory.mkdir(parents=True)
    weights_path = directory / PRETRAINED_WEIGHTS_FILE
    component = model.first_component
    if isinstance(component, Demucs):
        state_dict = component.load_network().state_dict()
        save_file({name: tensor.clone() for name, tensor in state_dict.items()}, weights_path)
        return

    with _disable_transformers_progress_bars():
        _save_transformers_model(list(model.components.values()), directory)
    _compress_weights(weights_path)
    if license_path := find_optional_file(component.model, component.commit, "LICENSE"):
        shutil.copyfile(license_path, directory / "LICENSE")
    for path in directory.iterdir():
        if path.name in PRETRAINED_CONFIG_FILES:
            _write_json(path, _drop_unsafe_keys(json.loads(path.read_bytes())))
        elif not is_allowed_model_file(path.name):
            raise InputError(
                f"The model of {next(iter(model.components))!r} needs the file {path.name}, which an export cannot "
                "contain. Fit with another model, or share the checkpoint."
            )


def _save_transformers_model(components: Sequence[Any], directory: Path) -> None:
    """Save the complete model if any of ``components`` needs it, which also serves encoders, and else the encoder."""
    for component_class in AUTO_CLASS_NAMES:
        if any(isinstance(component, component_class) for component in components):
            _save_complete_model(component_class, components[0].model, components[0].commit, directory)
            return
    _save_encoder(components, directory)


def _save_complete_model(component_class: type, model: str, commit: str | None, directory: Path) -> None:
    import transformers

    is_generative = component_class in {Whisper, Rewrite}
    auto_class = getattr(transformers, AUTO_CLASS_NAMES[component_class])
    network = load_frozen_model(auto_class, model, commit, generates=is_generative)
    _save_network(network, network.state_dict(), directory)
    if is_generative:
        # save_pretrained drops the keys that name the language of a fine-tuned Whisper, so the originals are restored.
        for file_name in (CONFIG_FILE, GENERATION_CONFIG_FILE):
            if config := load_model_json(model, commit, file_name):
                _write_json(directory / file_name, config)
            else:
                (directory / file_name).unlink(missing_ok=True)
    if component_class is Whisper:
        load_preprocessor(model, commit).save_pretrained(directory)
    _save_tokenizer(model, commit, directory)


def _save_encoder(encoders: Sequence[Any], directory: Path) -> None:
    import transformers

    encoder = encoders[0]
    if isinstance(encoder, SpeechEncoder):
        network, preprocessor = encoder.load_network_and_preprocessor()
    else:
        network = load_frozen_model(transformers.AutoModel, encoder.model, encoder.commit, OPTIONAL_WEIGHTS)
        preprocessor = None
    _save_network(network, _truncate_encoder(network, encoders), directory)
    if preprocessor is not None:
        preprocessor.save_pretrained(directory)
    if isinstance(encoder, TextEncoder):
        _save_tokenizer(encoder.model, encoder.commit, directory)


def _save_network(network: Any, state_dict: dict[str, Tensor], directory: Path) -> None:
    # An export allows no shard index, so all weights go into one file.
    network.save_pretrained(directory, state_dict=state_dict, max_shard_size="1000GB")


def _save_tokenizer(model: str, commit: str | None, directory: Path) -> None:
    tokenizer = load_tokenizer(model, commit)
    # Some tokenizers pad every text by default, and the ONNX graph has no attention mask.
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
    tokenizer.save_pretrained(directory)


def _truncate_encoder(network: Any, encoders: Sequence[Any]) -> dict[str, Tensor]:
    """Return the weights that ``encoders`` use, and change the config of ``network`` to match them."""
    config = network.config
    layers = [encoder.layer for encoder in encoders]
    supports_early_exit = isinstance(encoders[0], SpeechEncoder) or config.model_type in BLOCK_PATHS
    has_unused_blocks = all(isinstance(layer, int) and layer < config.num_hidden_layers for layer in layers)

    # `precision: auto` depends on the original size. A model from another export has already recorded that.
    is_large = sum(parameter.numel() for parameter in network.parameters()) >= LARGE_MODEL_PARAMETER_COUNT
    truncation = dict(getattr(config, TRUNCATION_KEY, {"blocks": None, "was_large": is_large}))
    if supports_early_exit and has_unused_blocks:
        truncation["blocks"] = max(layers)
        # Layer N is the input of block N, so that block must exist, but needs no weights.
        config.num_hidden_layers = max(layers) + 1
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: config.num_hidden_layers]
    setattr(config, TRUNCATION_KEY, truncation)

    if config.model_type == "whisper":
        # Loading would otherwise initialise a complete decoder with random weights.
        token_ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
        config.update(token_ids | {"decoder_layers": 0, "vocab_size": 1, "max_target_positions": 1})
    return {
        name: tensor
        for name, tensor in network.state_dict().items()
        if not (OPTIONAL_WEIGHTS.search(name) or is_truncated_weight(config, name))
    }


def _compress_weights(weights_path: Path) -> None:
    """Rewrite a safetensors file in half precision where that is lossless, as for a model that was trained in it."""
    weights = {name: _downcast_losslessly(tensor) for name, tensor in load_file(weights_path).items()}
    temporary_path = weights_path.with_suffix(".partial")
    save_file(weights, temporary_path, {"format": "pt"})
    temporary_path.replace(weights_path)


def _downcast_losslessly(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:
        for dtype in (torch.float16, torch.bfloat16):
            downcast = tensor.to(dtype)
            if torch.equal(downcast.float(), tensor):
                return downcast
    return tensor


def _drop_unsafe_keys(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _drop_unsafe_keys(value) for key, value in config.items() if not is_unsafe_config_key(key)}


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")


@contextmanager
def _disable_transformers_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
