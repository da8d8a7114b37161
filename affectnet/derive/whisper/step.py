"""The ``Whisper`` step: segmentation into 30-second windows, transcription and hallucination filtering."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, override

import numpy as np
import torch

from affectnet.derive.base import Transform
from affectnet.derive.whisper.decoding import Hypothesis, Transcriber
from affectnet.derive.whisper.prompt import is_english_only, read_cached_prompt, read_prompt
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.cache import Cache
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.pretrained import Pretrained, load_frozen_model, load_preprocessor, load_tokenizer
from affectnet.runtime.inference import InferenceRuntime, Precision

WINDOW_SAMPLES = 30 * SAMPLE_RATE
FRAME_SAMPLES = SAMPLE_RATE // 10
# The maximum distance by which a window boundary is shifted to a pause.
MAX_SHIFT_SAMPLES = 25 * FRAME_SAMPLES
SILENCE_LEVEL = 10 ** (-70 / 20)  # -70 dBFS
# OpenAI's thresholds for the no-speech probability and for the mean log probability of the tokens.
NO_SPEECH_THRESHOLD, LOG_PROBABILITY_THRESHOLD = 0.6, -1.0
# The ratio of the maximum frame level to the 20th percentile exceeds this for speech, but not for stationary noise.
MIN_SPEECH_LEVEL_RATIO = 2


class Transcript(NamedTuple):
    """The transcription result for one clip.

    Attributes:
        text: The joined text of its windows.
        detected_language: The code of the language detected in every window, or None if the windows disagree.
        language_scores: The log probability of each language, averaged over the windows.
    """

    text: str
    detected_language: str | None
    language_scores: dict[str, float]


class Whisper(Pretrained, Transform, stored_name="Whisper"):
    """Automatic speech recognition (ASR) with Whisper, for recordings of any length.

    Silence yields an empty transcript, and repetition loops are truncated.

    Args:
        model: The Hugging Face id or local directory of a Whisper model.
        language: A code or an English name, such as fi or finnish, or auto to detect it for each clip. By default the
            language for which the model was fine-tuned, or else it is identified from all clips of a speaker or
            recording.
        input: The audio column.
        full_window: Compute every frame of the padding to 30 s, as the reference implementation does. This is several
            times slower.
        precision: full, half, or auto, which is half on a GPU and on a CPU with bfloat16 instructions.
        revision: A branch, tag or commit of the model.
    """

    reads = ("audio",)
    writes = "text"

    @coerce_arguments
    def __init__(
        self,
        model: str = "openai/whisper-small",
        language: str | None = None,
        input: str = "audio",
        full_window: bool = False,
        precision: Precision = "auto",
        revision: str | None = None,
    ) -> None:
        self.model = model
        self.language = language
        self.input = input
        self.full_window = full_window
        self.precision = precision
        self.revision = self.commit = revision

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"language": self.language, "full_window": self.full_window, "precision": self.precision}

    @override
    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        """Add a fine-tuned checkpoint's prompt, so that transcripts which were decoded without it are not reused."""
        fields = super().get_cache_key_fields(cache)
        prompt = read_cached_prompt(self.model, self.commit, cache)
        if self.language:
            prompt.pop("languages", None)
        return fields | {"prompt": prompt} if prompt else fields

    def needs_language_decision(self, cache: Cache) -> bool:
        """Return whether neither ``language``, the model nor a subclass's ``derive`` determines the language.

        Call ``get_cache_key_fields`` first, which resolves the model's commit.
        """
        cls = type(self)
        is_overridden = cls.derive is not Whisper.derive or cls.derive_with_callback is not Whisper.derive_with_callback
        if self.language or is_overridden or is_english_only(self.model):
            return False
        return len(read_cached_prompt(self.model, self.commit, cache).get("languages", [])) != 1

    @override
    def load(self, device: torch.device) -> None:
        from transformers import AutoModelForSpeechSeq2Seq

        network = load_frozen_model(AutoModelForSpeechSeq2Seq, self.model, self.commit, generates=True)
        self.runtime = InferenceRuntime.for_network(network, device, self.precision, min_parameter_count=0)
        preprocessor = load_preprocessor(self.model, self.commit)
        tokenizer = load_tokenizer(self.model, self.commit)
        prompt = read_prompt(self.model, self.commit)
        if self.language:
            prompt["languages"] = [] if self.language == "auto" else [self.language]
        self._transcriber = Transcriber(
            self.model, network, preprocessor, tokenizer, self.runtime, prompt, self.full_window
        )

    @override
    def unload(self) -> None:
        del self._transcriber

    @override
    def derive(self, inputs: Sequence[np.ndarray]) -> list[str]:
        return [transcript.text for transcript in self.transcribe(inputs, [None] * len(inputs))]

    def transcribe(self, inputs: Sequence[np.ndarray], languages: Sequence[str | None]) -> list[Transcript]:
        """Transcribe each of ``inputs`` in its entry of ``languages``: a code, or None to detect it in each window."""
        windows_by_clip = [
            [window for window in split_at_pauses(waveform) if _compute_frame_levels(window).max() > SILENCE_LEVEL]
            for waveform in inputs
        ]
        all_windows = [window for windows in windows_by_clip for window in windows]
        window_languages = [code for code, windows in zip(languages, windows_by_clip, strict=True) for _ in windows]
        hypotheses = iter(self._transcriber.transcribe(all_windows, window_languages))
        return [_join_windows(windows, list(islice(hypotheses, len(windows)))) for windows in windows_by_clip]


def split_at_pauses(waveform: np.ndarray) -> list[np.ndarray]:
    """Split ``waveform`` into windows of similar length and at most 30 s, at low-energy frames between words."""
    if waveform.size <= WINDOW_SAMPLES:
        return [waveform]
    window_count = math.ceil(waveform.size / (WINDOW_SAMPLES - 2 * MAX_SHIFT_SAMPLES))
    boundaries = []
    for index in range(1, window_count):
        search_start = waveform.size * index // window_count - MAX_SHIFT_SAMPLES
        quietest_frame = _compute_frame_levels(waveform[search_start : search_start + 2 * MAX_SHIFT_SAMPLES]).argmin()
        boundaries.append(search_start + FRAME_SAMPLES * quietest_frame + FRAME_SAMPLES // 2)
    return np.split(waveform, boundaries)


def _join_windows(windows: Sequence[np.ndarray], hypotheses: Sequence[Hypothesis]) -> Transcript:
    text = " ".join(
        hypothesis.text
        for window, hypothesis in zip(windows, hypotheses, strict=True)
        if hypothesis.text and not _is_hallucination(window, hypothesis)
    )
    detected_languages = {hypothesis.language for hypothesis in hypotheses}
    language_scores = {
        code: sum(hypothesis.language_scores[code] for hypothesis in hypotheses) / len(hypotheses)
        for code in (hypotheses[0].language_scores if hypotheses else ())
    }
    return Transcript(text, detected_languages.pop() if len(detected_languages) == 1 else None, language_scores)


def _is_hallucination(window: np.ndarray, hypothesis: Hypothesis) -> bool:
    """Return whether Whisper detects no speech, and either its tokens are improbable or the audio is stationary."""
    levels = _compute_frame_levels(window)
    is_improbable = np.mean(hypothesis.log_probabilities) < LOG_PROBABILITY_THRESHOLD
    is_stationary = levels.max() < MIN_SPEECH_LEVEL_RATIO * np.quantile(levels, 0.2)
    return bool(hypothesis.no_speech_probability > NO_SPEECH_THRESHOLD and (is_improbable or is_stationary))


def _compute_frame_levels(waveform: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each frame of about 100 ms."""
    return np.array([frame.std() for frame in np.array_split(waveform, max(1, waveform.size // FRAME_SAMPLES))])
