"""Tokenisation, truncation and padding for text models."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from affectnet.errors import InputError
from affectnet.features.pooling import get_traced_length
from affectnet.io.pretrained import CONFIG_FILE, get_model_file, load_tokenizer
from affectnet.runtime.tensors import create_length_mask

log = logging.getLogger(__name__)


class TruncatingTokenizer:
    """A model's tokenizer that truncates to ``max_tokens`` or to the model's limit, and counts the truncated texts.

    Args:
        model: The name of a hub repository, or a local directory.
        commit: The revision of a hub repository.
        network: The loaded model, or None to read only its config.
        max_tokens: The maximum length of a sequence, including the special tokens.
    """

    def __init__(self, model: str, commit: str | None, network: Any, max_tokens: int) -> None:
        if network is not None and network.main_input_name != "input_ids":
            raise InputError(f"{model} is not a text model. Use SpeechEncoder for speech models.")
        self._model = model
        self._tokenizer = load_tokenizer(model, commit)
        config = _load_config(model, commit) if network is None else network.config
        # Models with relative positions, such as T5, store no limit. Others, such as GPT-2, use a different key.
        limit_key = config.attribute_map.get("max_position_embeddings", "max_position_embeddings")
        max_positions = config.to_dict().get(limit_key, max_tokens)
        self._max_length = min(max_tokens, self._tokenizer.model_max_length, max_positions)
        self._truncated_texts: set[str] = set()

    def encode(self, texts: Sequence[str], record_truncations: bool = True) -> list[list[int]]:
        """Return the token ids of each text."""
        encoded = self._tokenizer(list(texts), truncation=True, max_length=self._max_length)
        if record_truncations and encoded.encodings:
            pairs = zip(texts, encoded.encodings, strict=True)
            self._truncated_texts.update(text for text, encoding in pairs if encoding.overflowing)
        # An empty text has no tokens if the model has no special tokens.
        return [token_ids or [self._tokenizer.eos_token_id or 0] for token_ids in encoded["input_ids"]]

    def encode_segments(self, sequences: Sequence[Sequence[str]]) -> list[tuple[list[int], int]]:
        """Join each sequence's texts with the separator token, and add the special tokens at both ends.

        Whole texts are dropped from the start of a sequence until it fits. Only its last text is ever truncated.

        Returns:
            For each sequence, its token ids and the index of the first token of its last text.
        """
        template = self._tokenizer("a", return_special_tokens_mask=True)
        special_mask, template_ids = template["special_tokens_mask"], template["input_ids"]
        prefix = template_ids[: special_mask.index(0)]
        suffix = template_ids[len(template_ids) - special_mask[::-1].index(0) :]
        separator_ids = (self._tokenizer.sep_token_id, self._tokenizer.eos_token_id)
        separator = [token_id for token_id in separator_ids if token_id is not None][:1]
        capacity = max(1, self._max_length - len(prefix) - len(suffix))

        texts = list(dict.fromkeys(text for sequence in sequences for text in sequence))
        encoded = self._tokenizer(texts, add_special_tokens=False, truncation=True, max_length=capacity)
        ids_by_text = dict(zip(texts, encoded["input_ids"], strict=True))
        results = []
        for *earlier_texts, last_text in sequences:
            last_ids, earlier_ids = ids_by_text[last_text], list[int]()
            for text in reversed(earlier_texts):
                extended_ids = ids_by_text[text] + separator + earlier_ids
                if len(extended_ids) + len(last_ids) > capacity:
                    break
                earlier_ids = extended_ids
            results.append((prefix + earlier_ids + last_ids + suffix, len(prefix) + len(earlier_ids)))
        return results

    def truncate_for_tracing(self, token_ids: Tensor) -> Tensor:
        """Truncate ``token_ids`` [tokens] as the tokenizer does, keeping the special tokens at both ends."""
        special_mask = self._tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        length: Any = get_traced_length(token_ids)
        truncated_length = length.clamp(max=self._max_length)
        if self._tokenizer.truncation_side == "left":
            prefix_length = special_mask.index(0)
        else:
            prefix_length = truncated_length - special_mask[::-1].index(0)
        indices = torch.arange(truncated_length)
        return token_ids[torch.where(indices < prefix_length, indices, indices + length - truncated_length)]

    def pad_batch(self, sequences: list[list[int]], device: torch.device) -> dict[str, Tensor]:
        """Return the model inputs ``input_ids`` and ``attention_mask``, each of shape [texts, tokens]."""
        pad_id = self._tokenizer.pad_token_id or 0
        lengths = [len(sequence) for sequence in sequences]
        max_length = max(lengths)
        input_ids = torch.tensor([sequence + [pad_id] * (max_length - len(sequence)) for sequence in sequences])
        mask = create_length_mask(lengths, max_length, device)
        return {"input_ids": input_ids.to(device), "attention_mask": mask.long()}

    def log_truncations(self) -> None:
        """Warn about the texts that were truncated since the last call."""
        if count := len(self._truncated_texts):
            log.warning("%s: %d texts were truncated to %d tokens.", self._model, count, self._max_length)
        self._truncated_texts.clear()


def _load_config(model: str, commit: str | None) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(get_model_file(model, commit, CONFIG_FILE).parent, trust_remote_code=False)
