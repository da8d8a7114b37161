"""Revision pinning and loading of pretrained models."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, override

import torch

from affectnet.errors import InputError
from affectnet.io.cache import Cache, digest_file, digest_json
from affectnet.io.downloads import CONFIG_FILE, find_model_file, get_model_file, load_from_snapshot
from affectnet.io.operation import Operation
from affectnet.runtime.inference import EncoderPrecision, InferenceRuntime, Precision

# Weights that no hidden state depends on, and that checkpoints often omit.
OPTIONAL_WEIGHTS = re.compile(r"(^|\.)(pooler\.|masked_spec_embed|decoder\.)")
_ENCODER_WEIGHTS = re.compile(r"(^|\.)(encoder|feature_extractor|feature_projection|transformer)\.|^(model\.)?layers\.")
_BLOCK_INDEX = re.compile(r"^(?:encoder\.|transformer\.)?layers?\.(\d+)\.")
# The config key of an encoder that an export has truncated: {"blocks": blocks with weights, "was_large": bool}.
TRUNCATION_KEY = "affectnet_cut"
HALF_PRECISION_VARIANT = {"computed_in": "half"}

GENERATION_CONFIG_FILE = "generation_config.json"
PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
EXPECTED_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
OPTIONAL_TOKENIZER_FILES = (
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "vocab.*",
    "*.model",
)


class Pretrained(Operation):
    """An operation with a pretrained model. Its cache key has the model's commit instead of its name.

    Attributes:
        model: The name of a hub repository, or a local directory.
        revision: The requested branch, tag or commit.
        commit: The resolved revision, which ``get_cache_key_fields`` sets.
        auto_precision: What ``precision: auto`` stands for. A checkpoint may fix it. It is not in the cache key.
    """

    untracked_attributes = ("commit", "_encoder_commit", "auto_precision", "max_layer", "runtime")
    model: str
    revision: str | None = None
    commit: str | None = None
    precision: EncoderPrecision = "full"
    auto_precision: Precision = "auto"
    runtime: InferenceRuntime = InferenceRuntime(torch.device("cpu"))

    @property
    def effective_precision(self) -> EncoderPrecision:
        return self.auto_precision if self.precision == "auto" else self.precision

    @property
    def float32_precision(self) -> EncoderPrecision:
        """The precision that computes in float32, as an ONNX graph does, with the weights of ``precision``."""
        return "int8_weights" if self.precision in {"int8", "int8_weights"} else "full"

    def resolve_revision(self, cache: Cache) -> str:
        """Return the string that identifies the model's weights in the cache key."""
        return resolve_revision(self.model, self.revision, cache)

    @override
    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        self.commit = self.resolve_revision(cache)
        return super().get_cache_key_fields(cache) | {"revision": self.commit}

    @override
    def get_cache_variants(self) -> list[dict[str, Any]]:
        """Accept results of either precision under ``auto``, so that different machines can share a cache."""
        return [{}, HALF_PRECISION_VARIANT] if self.effective_precision == "auto" else [{}]

    @override
    def get_loaded_variant(self) -> dict[str, Any]:
        return HALF_PRECISION_VARIANT if self.effective_precision == "auto" and self.runtime.is_half_precision else {}

    @override
    def get_checkpoint_arguments(self) -> dict[str, Any]:
        """Return the arguments with an absolute model directory, or with the revision pinned to its commit."""
        arguments = self.get_arguments()
        if Path(self.model).is_dir():
            arguments["model"] = str(Path(self.model).absolute())
        elif "revision" in arguments:
            arguments["revision"] = self.commit
        return arguments


class WeightMismatchError(InputError):
    """The weights of a pretrained model do not match its architecture."""

    def __init__(self, model: str, network: Any, weight_names: list[str]) -> None:
        super().__init__(
            f"The weights of {model} do not match {type(network).__name__}, so its outputs would be wrong: "
            f"{len(weight_names)} are missing or unexpected, such as {min(weight_names)}. Choose a model with a "
            "standard architecture that was trained for this task."
        )
        self.weight_names = weight_names


def resolve_revision(model: str, revision: str | None, cache: Cache, file_name: str = CONFIG_FILE) -> str:
    """Return the commit of a hub model, or the digest of a local model directory.

    The commit is also stored in ``cache``, so that cached features need neither the hub nor the model's files.

    Args:
        model: The name of a hub repository, or a local directory.
        revision: A branch, tag or commit, or None for the default branch.
        cache: The feature cache.
        file_name: A file of the repository, which is downloaded if the revision is unknown.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(model).is_dir():
        return digest_file(Path(model))
    key = digest_json(["revision", model, revision])
    cached_commit = cache.get(key)
    with wrap_model_errors(model):
        path = try_to_load_from_cache(model, file_name, revision=revision)
        if not isinstance(path, str):
            if cached_commit:
                return cached_commit.decode()
            path = hf_hub_download(model, file_name, revision=revision)
    commit = Path(path).parents[file_name.count("/")].name
    if cached_commit != commit.encode():
        cache.write("revision", {key: commit.encode()})
    return commit


def load_model_json(model: str, commit: str | None, name: str) -> dict[str, Any]:
    """Load the JSON file ``name`` of a model. Return an empty dict if the model has no such file."""
    with wrap_model_errors(model):
        path = find_model_file(model, commit, name)
        return json.loads(path.read_bytes()) if path else {}


def load_preprocessor(model: str, commit: str | None) -> Any:
    """Load the transformers feature extractor of a speech model."""
    from transformers import AutoFeatureExtractor

    from_pretrained = partial(AutoFeatureExtractor.from_pretrained, trust_remote_code=False)
    with wrap_model_errors(model):
        return load_from_snapshot(from_pretrained, model, commit, optional_files=PREPROCESSOR_FILES)


def load_tokenizer(model: str, commit: str | None, for_chat: bool = False) -> Any:
    """Load the tokenizer of a model. With ``for_chat``, it must have a chat template."""
    from transformers import AutoConfig, AutoTokenizer

    def from_pretrained(source: str, **options: Any) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{model} has no tokenizer files. Download them, or save them in the model's directory.")
        if for_chat and not tokenizer.chat_template:
            raise InputError(f"{model} has no chat template to separate instructions from text. Choose a chat model.")
        return tokenizer

    with wrap_model_errors(model):
        config = AutoConfig.from_pretrained(get_model_file(model, commit, CONFIG_FILE).parent, trust_remote_code=False)
        config.name_or_path = model  # transformers selects some tokenizer classes by the model's name.
        return load_from_snapshot(from_pretrained, model, commit, EXPECTED_TOKENIZER_FILES, OPTIONAL_TOKENIZER_FILES)


def load_frozen_model(
    model_class: Any,
    model: str,
    commit: str | None,
    optional_weights: re.Pattern[str] | None = None,
    unused_weights: re.Pattern[str] | None = None,
    generates: bool = False,
    **options: Any,
) -> Any:
    """Load a network in float32 and evaluation mode, without gradients.

    Args:
        model_class: A transformers model class or auto class.
        model: The name of a hub repository, or a local directory.
        commit: The revision of a hub repository.
        optional_weights: Matches the weights that the model's files may lack.
        unused_weights: Matches the extra encoder weights that the files may have. A task head is always allowed.
        generates: Whether the model generates text, and so needs its generation config.
        **options: Further arguments of ``from_pretrained``.

    Raises:
        WeightMismatchError: If any other weight is missing or unexpected.
    """
    from_pretrained = partial(
        model_class.from_pretrained,
        dtype=torch.float32,
        trust_remote_code=False,
        use_kernels=False,  # On a GPU, transformers would download kernels from the hub and run them.
        output_loading_info=True,
        **options,
    )
    expected_files = [GENERATION_CONFIG_FILE] if generates else []
    with wrap_model_errors(model):
        network, loading_info = load_from_snapshot(from_pretrained, model, commit, expected_files)
    missing_names = [
        name
        for name in loading_info["missing_keys"]
        if not (optional_weights and optional_weights.search(name)) and not is_truncated_weight(network.config, name)
    ]
    unexpected_names = [
        name
        for name in loading_info["unexpected_keys"]
        if _ENCODER_WEIGHTS.search(name) and not (unused_weights and unused_weights.search(name))
    ]
    if missing_names or unexpected_names:
        raise WeightMismatchError(model, network, missing_names + unexpected_names)
    return network.eval().requires_grad_(False)


def is_truncated_weight(config: Any, weight_name: str) -> bool:
    """Return whether a weight belongs to a block that an export omits, because no forward pass reaches it."""
    block_count = getattr(config, TRUNCATION_KEY, {}).get("blocks")
    match = _BLOCK_INDEX.match(weight_name)
    return block_count is not None and match is not None and int(match[1]) >= block_count


@contextmanager
def wrap_model_errors(model: str) -> Iterator[None]:
    """Convert any error in downloading or loading ``model`` to an ``InputError``, and silence transformers."""
    # transformers warns about each task head that it drops. load_frozen_model validates the weights that matter.
    logger = logging.getLogger("transformers")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub, its HTTP client and the weight formats share no base exception.
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"The model {model!r} cannot be downloaded or loaded. Check its name and your connection, "
            "run 'hf auth login' if it is gated, or pass the path of a directory that contains it.\n"
            f"  Cause: {type(error).__name__}: {cause}"
        ) from error
    finally:
        logger.setLevel(previous_level)
