"""Batched greedy decoding of Whisper's 30-second windows. Finished sequences are removed from the batch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from affectnet.derive.whisper.encoder import SAMPLES_PER_FRAME, embed_log_mels, run_blocks
from affectnet.derive.whisper.prompt import DEFAULT_TASK, Prompt, get_language_token_ids
from affectnet.errors import InputError
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.runtime.inference import InferenceRuntime

WINDOWS_PER_BATCH = {"cpu": 16, "cuda": 32}
# The first and last frames of the padding are all computed. The frames between them are subsampled by the stride.
DENSE_HEAD_FRAMES, DENSE_TAIL_FRAMES, PADDING_STRIDE = 50, 4, 7
# Shorter repetitions, such as "no, no, no, no", occur in real speech.
MIN_LOOP_TOKENS, MIN_LOOP_REPEATS = 32, 4


@dataclass
class Hypothesis:
    """The decoding result for one window.

    Attributes:
        no_speech_probability: The probability of the no-speech token.
        tokens: The generated token ids, without the end-of-text token.
        log_probabilities: The log probability of each generated token, including the end-of-text token.
        text: The decoded tokens.
        language_scores: The log probability of each candidate language, by its code.
    """

    no_speech_probability: float
    tokens: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    text: str = ""
    language_scores: dict[str, float] = field(default_factory=dict)

    @property
    def language(self) -> str:
        """The code of the most probable language, or "" for an English-only model."""
        return max(self.language_scores, key=self.language_scores.__getitem__, default="")


def count_looped_tokens(tokens: list[int]) -> int:
    """Return the number of trailing tokens that repeat a phrase beyond its first occurrence, or 0 if there is no loop.

    >>> count_looped_tokens([9, *[1, 2] * 16]), count_looped_tokens([9, *[1, 2] * 5])
    (30, 0)
    """
    for period in range(1, len(tokens) // MIN_LOOP_REPEATS + 1):
        repeat_count = max(MIN_LOOP_REPEATS, math.ceil(MIN_LOOP_TOKENS / period))
        if tokens[-period * repeat_count :] == tokens[-period:] * repeat_count:
            return period * (repeat_count - 1)
    return 0


def subsample_padding(audio_frame_count: int, window_frame_count: int) -> tuple[Tensor, Tensor]:
    """Select the encoder frames of a window to compute.

    Most of a window is padding, whose frames are nearly identical, but removing them reduces accuracy. One frame
    therefore represents each block of ``PADDING_STRIDE`` frames, with its attention weight scaled by the block size.

    Returns:
        The indices [frames] of the selected frames, and the number of frames [frames] that each represents.
    """
    sparse_end = window_frame_count - DENSE_TAIL_FRAMES
    sparse_indices = torch.arange(min(audio_frame_count + DENSE_HEAD_FRAMES, sparse_end), sparse_end)
    weights = torch.ones(window_frame_count).index_fill_(0, sparse_indices, 0)
    for block in sparse_indices.split(PADDING_STRIDE) if len(sparse_indices) else ():
        weights[block[len(block) // 2]] = len(block)
    return weights.nonzero()[:, 0], weights[weights > 0]


class Transcriber:
    """A loaded Whisper model with its decoding loop.

    Args:
        model: The model id or directory, for error messages.
        network: The ``WhisperForConditionalGeneration`` instance.
        preprocessor: Its feature extractor.
        tokenizer: Its tokenizer.
        runtime: The device and precision.
        prompt: The candidate languages and the task.
        full_window: Compute every padding frame instead of using ``subsample_padding``.
    """

    def __init__(
        self,
        model: str,
        network: Any,
        preprocessor: Any,
        tokenizer: Any,
        runtime: InferenceRuntime,
        prompt: Prompt,
        full_window: bool,
    ) -> None:
        self._generation_config = network.generation_config
        language_ids = _get_language_vocabulary(model, network)
        self._network = runtime.prepare_network(network)
        self._preprocessor = preprocessor
        self._tokenizer = tokenizer
        self._eos_id = tokenizer.eos_token_id
        self._full_window = full_window
        # Separate instances, so that an out-of-memory error reduces the batch size of only one stage.
        self._encoder_runtime, self._decoder_runtime = runtime, replace(runtime)
        candidate_ids = get_language_token_ids(model, language_ids, prompt.get("languages", []))
        self._language_ids_by_code = {
            token.strip("<|>"): token_id for token, token_id in language_ids.items() if token_id in candidate_ids
        }
        self._task = prompt.get("task", DEFAULT_TASK)
        if candidate_ids and self._task not in self._generation_config.task_to_id:
            raise InputError(f"{model} does not support the task {self._task!r}. Correct its generation_config.json.")
        for block in network.model.decoder.layers:
            block.encoder_attn.register_forward_pre_hook(self._inject_attention_bias, with_kwargs=True)

    def transcribe(self, windows: Sequence[np.ndarray], languages: Sequence[str | None] = ()) -> list[Hypothesis]:
        """Decode 16 kHz ``windows`` of up to 30 s. ``languages`` has each window's code, or None to detect it."""

        def transcribe_batch(indices: list[int]) -> list[Hypothesis]:
            states, attention_bias = self._encode_windows([windows[index] for index in indices])
            batch_languages = [languages[index] if languages else None for index in indices]
            return self._decode_states(states, attention_bias, batch_languages)

        batch_size = WINDOWS_PER_BATCH.get(self._decoder_runtime.device.type, WINDOWS_PER_BATCH["cpu"])
        hypotheses = self._decoder_runtime.map_batches(
            range(len(windows)), [1] * len(windows), transcribe_batch, max_positions=batch_size
        )
        for hypothesis in hypotheses:
            text = self._tokenizer.decode(hypothesis.tokens, clean_up_tokenization_spaces=False)
            hypothesis.text = text.rstrip("\ufffd").strip()  # Truncation can split a multibyte character.
        return hypotheses

    def _encode_windows(self, windows: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Return the encoder states [windows, frames, width] and the attention bias [windows, 1, 1, frames]."""
        encoder, runtime = self._network.model.encoder, self._encoder_runtime
        window_frame_count = encoder.config.max_source_positions
        frame_indices, frame_weights = [], []
        for window in windows:
            audio_frame_count = window_frame_count if self._full_window else math.ceil(window.size / SAMPLES_PER_FRAME)
            indices, weights = subsample_padding(audio_frame_count, window_frame_count)
            frame_indices.append(indices)
            frame_weights.append(weights)
        frame_counts = list(map(len, frame_indices))

        def compute_attention_bias(weights: Iterable[Tensor]) -> Tensor:
            return pad_sequence(list(weights), batch_first=True).log().to(runtime.device, runtime.dtype)[:, None, None]

        def embed_window(index: int) -> Tensor:
            with torch.autocast("cpu", enabled=False):
                inputs = self._preprocessor(windows[index], sampling_rate=SAMPLE_RATE, return_tensors="pt")
            return embed_log_mels(encoder, inputs.input_features.to(runtime.device))[0, frame_indices[index]]

        def encode_batch(indices: list[int]) -> list[Tensor]:
            embeddings = pad_sequence(list(map(embed_window, indices)), batch_first=True)
            padded = run_blocks(encoder, embeddings, compute_attention_bias(frame_weights[index] for index in indices))
            return [states[: frame_counts[index]] for states, index in zip(padded, indices, strict=True)]

        window_states = runtime.map_batches(range(len(windows)), frame_counts, encode_batch)
        return pad_sequence(window_states, batch_first=True).to(runtime.dtype), compute_attention_bias(frame_weights)

    def _inject_attention_bias(self, module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Pass the bias to a cross-attention module, because the decoder has no parameter for an encoder mask."""
        return args, kwargs | {"attention_mask": self._attention_bias}

    def _decode_states(
        self, states: Tensor, attention_bias: Tensor, languages: Sequence[str | None]
    ) -> list[Hypothesis]:
        """Decode greedily from the output of ``_encode_windows``."""
        config = self._generation_config
        self._attention_bias = attention_bias
        cache: Any = None

        def compute_logits(input_ids: Tensor) -> Tensor:
            """Append ``input_ids`` [rows, tokens] to the cache, and return the next logits [rows, vocabulary]."""
            nonlocal cache
            output = self._network.model.decoder(input_ids, encoder_hidden_states=states, cache=cache, use_cache=True)
            cache = output.cache
            return self._network.proj_out(output.last_hidden_state[:, -1]).float()

        start_ids = torch.full((len(states), 1), config.decoder_start_token_id, device=states.device)
        hypotheses, prompt_ids = self._start_hypotheses(compute_logits(start_ids), languages)
        input_ids = torch.tensor(prompt_ids, device=states.device)

        suppressed_ids = [token for token in config.suppress_tokens or () if token < self._eos_id]
        first_suppressed_ids = [*suppressed_ids, *(config.begin_suppress_tokens or ())]
        active = hypotheses
        for step in range(self._network.config.max_target_positions - 1 - input_ids.shape[1]):
            # All ids above the end-of-text token are special tokens.
            logits = compute_logits(input_ids)[:, : self._eos_id + 1]
            logits[:, suppressed_ids if step else first_suppressed_ids] = -torch.inf
            log_probabilities, next_ids = logits.log_softmax(1).max(1)
            updates = zip(active, next_ids.tolist(), log_probabilities.tolist(), strict=True)
            unfinished_rows = [row for row, update in enumerate(updates) if self._append_token(*update)]
            if not unfinished_rows:
                break
            if len(unfinished_rows) < len(active):
                # The encoder states need no selection, because the decoder now reads them from its cache.
                cache.batch_select_indices(torch.tensor(unfinished_rows, device=states.device))
                active = [active[row] for row in unfinished_rows]
                next_ids = next_ids[unfinished_rows]
                self._attention_bias = self._attention_bias[unfinished_rows]
            input_ids = next_ids[:, None]
        return hypotheses

    def _start_hypotheses(
        self, logits: Tensor, languages: Sequence[str | None]
    ) -> tuple[list[Hypothesis], list[list[int]]]:
        """Return each row's empty hypothesis and prompt, from the ``logits`` [rows, vocabulary] of the start token."""
        no_timestamps_id = self._generation_config.no_timestamps_token_id
        no_speech_id = no_timestamps_id - 1
        hypotheses = [Hypothesis(probability) for probability in logits.softmax(1)[:, no_speech_id].tolist()]
        if not self._language_ids_by_code:
            return hypotheses, [[no_timestamps_id]] * len(hypotheses)
        task_id = self._generation_config.task_to_id[self._task]
        language_scores = logits[:, list(self._language_ids_by_code.values())].log_softmax(1).tolist()
        prompt_ids = []
        for hypothesis, scores, language in zip(hypotheses, language_scores, languages, strict=True):
            hypothesis.language_scores = dict(zip(self._language_ids_by_code, scores, strict=True))
            prompt_ids.append([self._language_ids_by_code[language or hypothesis.language], task_id, no_timestamps_id])
        return hypotheses, prompt_ids

    def _append_token(self, hypothesis: Hypothesis, token: int, log_probability: float) -> bool:
        """Extend ``hypothesis``, truncate it if it loops, and return whether it is unfinished."""
        hypothesis.log_probabilities.append(log_probability)
        if token == self._eos_id:
            return False
        hypothesis.tokens.append(token)
        looped_count = count_looped_tokens(hypothesis.tokens)
        if looped_count:
            del hypothesis.tokens[-looped_count:], hypothesis.log_probabilities[-looped_count:]
        return not looped_count


def _get_language_vocabulary(model: str, network: Any) -> dict[str, int]:
    """Validate the generation config, and return the id of each language token. An English-only model has none."""
    # Whisper's attributes exist only if generation_config.json defines them.
    config = network.generation_config.to_dict()
    is_multilingual = config.get("is_multilingual", "lang_to_id" in config)
    required_keys = ["no_timestamps_token_id", *(["lang_to_id", "task_to_id"] if is_multilingual else [])]
    if network.config.model_type != "whisper" or not all(config.get(key) for key in required_keys):
        raise InputError(
            f"Whisper's model must be a Whisper checkpoint whose generation config has {', '.join(required_keys)}, "
            f"such as openai/whisper-small, got {model!r}."
        )
    return network.generation_config.lang_to_id if is_multilingual else {}
