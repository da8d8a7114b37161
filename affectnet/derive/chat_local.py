"""Chat backend for local transformers models."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch

from affectnet.derive.chat import REASONING_END, REASONING_START, Reply, ReplyCallback
from affectnet.io.pretrained import load_frozen_model, load_tokenizer, wrap_model_errors
from affectnet.runtime.inference import LARGE_MODEL_PARAMETER_COUNT, InferenceRuntime, Precision

USER_MESSAGE_PLACEHOLDER = "\x00transcript\x00"
# The default token limit is twice the token count of the text plus this margin.
TOKEN_MARGIN = 32


class LocalChat:
    """A ``ChatBackend`` that decodes greedily in batches, with a shared key-value cache for the system prompt.

    Args:
        model: The Hugging Face model id or local directory.
        commit: The revision of a Hub model.
        device: The device for inference.
        precision: The requested precision of the weights.
    """

    def __init__(self, model: str, commit: str | None, device: torch.device, precision: Precision) -> None:
        from transformers import AutoModelForCausalLM

        self._model = model
        self._tokenizer = load_tokenizer(model, commit, for_chat=True)
        network = load_frozen_model(AutoModelForCausalLM, model, commit, generates=True)
        # On a CPU, autoregressive decoding is slower in half precision.
        min_parameter_count = math.inf if device.type == "cpu" else LARGE_MODEL_PARAMETER_COUNT
        self.runtime = InferenceRuntime.for_network(network, device, precision, min_parameter_count)
        self._network = self.runtime.prepare_network(network)
        # For a non-contiguous input, the output layer copies its weight matrix for each row, which takes gigabytes.
        network.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        eos_ids = network.generation_config.eos_token_id
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        self._eos_ids = list({*eos_ids, self._tokenizer.eos_token_id} - {None})
        # Reasoning delimiters are not skipped, because strip_reasoning needs them.
        self._skipped_ids = {
            token_id
            for token_id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special and not (REASONING_START.match(token.content) or REASONING_END.match(token.content))
        }

    def close(self) -> None:
        del self._network

    def generate_replies(
        self, system_prompt: str, texts: Sequence[str], max_tokens: int | None, on_reply: ReplyCallback
    ) -> None:
        prefix_ids, suffix_ids = self._tokenize_template(system_prompt)
        reply_prefix = self._find_open_delimiter(suffix_ids)
        # With split_special_tokens, a text that spells a special token cannot end the user message.
        text_ids = [self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts]
        token_limits = [max_tokens or 2 * len(ids) + TOKEN_MARGIN for ids in text_ids]
        with self.runtime.inference_context():
            prefix_cache = self._network(torch.tensor([prefix_ids], device=self.runtime.device), use_cache=True).cache

        def process_batch(indices: list[int]) -> list[int]:
            continuations = [text_ids[index] + suffix_ids for index in indices]
            batch_limit = max(token_limits[index] for index in indices)
            outputs = self._generate_tokens(prefix_ids, copy.deepcopy(prefix_cache), continuations, batch_limit)
            for index, output_ids in zip(indices, outputs, strict=True):
                on_reply(index, self._decode_reply(output_ids, token_limits[index], reply_prefix))
            return indices

        lengths = [len(ids) + limit for ids, limit in zip(text_ids, token_limits, strict=True)]
        self.runtime.map_batches(range(len(texts)), lengths, process_batch)

    def _tokenize_template(self, system_prompt: str) -> tuple[list[int], list[int]]:
        """Return the token ids of the chat template before and after the user message."""
        messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": USER_MESSAGE_PLACEHOLDER}]
        with wrap_model_errors(self._model):
            prompt = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            prefix, suffix = prompt.split(USER_MESSAGE_PLACEHOLDER)
            return (
                self._tokenizer.encode(prefix, add_special_tokens=False),
                self._tokenizer.encode(suffix, add_special_tokens=False),
            )

    def _find_open_delimiter(self, suffix_ids: list[int]) -> str:
        """Return the reasoning start delimiter with which the chat template ends, or "" if there is none."""
        last_word = "".join(self._tokenizer.decode(suffix_ids).split()[-1:])
        return next((match[0] for match in REASONING_START.finditer(last_word) if match.end() == len(last_word)), "")

    def _generate_tokens(
        self, prefix_ids: list[int], prefix_cache: Any, continuations: list[list[int]], token_limit: int
    ) -> list[list[int]]:
        """Return the generated token ids for each continuation. Padding goes between it and the cached prefix."""
        max_length, pad_id = max(map(len, continuations)), self._eos_ids[0]
        input_ids = [prefix_ids + [pad_id] * (max_length - len(ids)) + ids for ids in continuations]
        mask = [[1] * len(prefix_ids) + [0] * (max_length - len(ids)) + [1] * len(ids) for ids in continuations]
        prefix_cache.batch_repeat_interleave(len(continuations))
        output_ids = self._network.generate(
            torch.tensor(input_ids, device=self.runtime.device),
            attention_mask=torch.tensor(mask, device=self.runtime.device),
            cache=prefix_cache,
            max_new_tokens=token_limit,
            do_sample=False,
            repetition_penalty=1.0,  # A rewrite repeats most of its input.
            eos_token_id=self._eos_ids,
            pad_token_id=pad_id,
        )
        return output_ids[:, len(input_ids[0]) :].tolist()

    def _decode_reply(self, output_ids: list[int], token_limit: int, reply_prefix: str) -> Reply:
        eos_index = next(
            (index for index, token in enumerate(output_ids[:token_limit]) if token in self._eos_ids), None
        )
        text = self._tokenizer.decode([token for token in output_ids[:eos_index] if token not in self._skipped_ids])
        return Reply(reply_prefix + text, "truncated" if eos_index is None else "finished")
