"""The Whisper step: decoding, windowing and the prompts of fine-tuned checkpoints."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from helpers import apply_step, make_tone
from hypothesis import given
from hypothesis import strategies as st

from affectnet.derive import Whisper
from affectnet.derive.whisper.decoding import count_looped_tokens
from affectnet.derive.whisper.step import WINDOW_SAMPLES, split_at_pauses
from affectnet.errors import InputError
from affectnet.features.pipeline.transcription import compute_word_error_rate
from affectnet.io.audio.decoding import decode_audio
from affectnet.io.cache import Cache

MODEL = "openai/whisper-tiny"
CPU = torch.device("cpu")
# Token ids of the tiny random model.
EN, DE, FI, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 8, 9, 10, 11, 12, 14


@pytest.fixture(scope="module")
def emodb_clips(corpora):
    """Return a neutral recording of each EmoDB sentence, by its text."""
    sentences = pd.read_csv(corpora / "emodb/sentences.tsv", sep="\t")
    return {text: decode_audio(min((corpora / "emodb/wav").glob(f"??{code}N*"))) for code, text in sentences.to_numpy()}


@pytest.mark.slow
@pytest.mark.parametrize("language", ["German", None])
@torch.no_grad()
def test_batch_matches_unbatched_transformers_generate(emodb_clips, language):
    network = hf.WhisperForConditionalGeneration.from_pretrained(MODEL)
    processor = hf.AutoProcessor.from_pretrained(MODEL)
    clips = list(emodb_clips.values())[2:7]
    transcripts = apply_step(Whisper(MODEL, language, full_window=True, precision="full"), clips)
    for clip, transcript in zip(clips, transcripts, strict=True):
        inputs = processor(clip, sampling_rate=16_000, return_tensors="pt")
        tokens = network.generate(**inputs, language=language and "de", task="transcribe")
        assert transcript == processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


@pytest.mark.slow
def test_padding_subsampling_has_low_error_and_is_batch_invariant(emodb_clips):
    clips, step = list(emodb_clips.values()), Whisper(MODEL, "de", precision="full")
    transcripts = apply_step(step, clips)
    references = apply_step(Whisper(MODEL, "de", full_window=True), clips)
    assert compute_word_error_rate(references, transcripts)[0] < 0.1
    assert apply_step(step, clips[:1]) == transcripts[:1]


@pytest.mark.slow
def test_frame_weight_is_equivalent_to_repeating_frame(monkeypatch):
    """The weights are passed as an attention mask, which transformers would silently ignore if it were renamed."""
    step = Whisper(MODEL, "en", precision="full")
    step.load(CPU)

    def compute_scores(copy_count, weight):
        indices = torch.tensor([*range(50), *[900] * copy_count])
        weights = torch.tensor([1.0] * 50 + [weight] * copy_count)
        monkeypatch.setattr("affectnet.derive.whisper.decoding.subsample_padding", lambda *_: (indices, weights))
        (hypothesis,) = step._transcriber.transcribe([make_tone()])
        return [np.log(hypothesis.no_speech_probability), *hypothesis.log_probabilities[:2]]

    expected = compute_scores(copy_count=200, weight=1)
    assert compute_scores(copy_count=1, weight=200) == pytest.approx(expected, abs=1e-3)
    assert compute_scores(copy_count=1, weight=1) != pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_recording_longer_than_window_is_fully_transcribed(emodb_clips):
    recording = np.concatenate([np.pad(clip, 14_000) for clip in emodb_clips.values()])
    assert recording.size > 1.3 * WINDOW_SAMPLES
    (transcript,) = apply_step(Whisper("openai/whisper-base", "de"), [recording])
    assert compute_word_error_rate([" ".join(emodb_clips)], [transcript])[0] < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("language", ["en", None])
def test_silence_and_stationary_noise_have_empty_transcripts(language):
    noise = np.random.default_rng(0).normal(size=48_000).astype("f")
    clips = [0 * noise, noise[:1], 1e-5 * noise, 0.002 * noise, 0.1 * noise, 0.02 * make_tone(50, 3)]
    assert apply_step(Whisper(MODEL, language), clips) == [""] * len(clips)


@pytest.mark.slow
def test_repetition_loop_stops_decoding():
    step = Whisper(MODEL, "en")
    step.load(CPU)
    phrase_ids = step._transcriber._tokenizer.encode(" over and", add_special_tokens=False)
    step_count = 0

    def force_repetition(module, inputs, logits):
        nonlocal step_count
        step_count += 1
        logits[:, phrase_ids[step_count % 2]] = 1e4

    step._transcriber._network.proj_out.register_forward_hook(force_repetition)
    assert step.derive([np.pad(make_tone(), 8000)]) == ["over and"]
    assert step_count < 40


@given(st.lists(st.integers(0, 99), max_size=40, unique=True), st.lists(st.integers(100, 999), min_size=1, unique=True))
def test_loop_truncation_preserves_prefix_and_one_period(prefix, period):
    tokens = prefix + period * 40
    length = next(length for length in range(len(tokens) + 1) if count_looped_tokens(tokens[:length]))
    assert tokens[: length - count_looped_tokens(tokens[:length])] == prefix + period


@given(st.integers(1, 200 * 16_000))
def test_windows_partition_waveform_within_length_limit(sample_count):
    waveform = np.random.default_rng(sample_count).standard_normal(sample_count, "f")
    windows = split_at_pauses(waveform)
    assert all(0 < window.size <= WINDOW_SAMPLES for window in windows)
    np.testing.assert_array_equal(np.concatenate(windows), waveform)


@pytest.mark.slow
def test_unknown_language_is_rejected_with_suggestion():
    with pytest.raises(InputError, match=r"language 'finish'.*'finnish'"):
        apply_step(Whisper(MODEL, "finish"), [])


@pytest.fixture
def save_checkpoint(tiny, tmp_path):
    """Return a function that copies the tiny model with overrides in its config files, and returns the directory."""

    def save_with_overrides(generation_config, model_config=None):
        directory = shutil.copytree(tiny("transcriber"), tmp_path / "fine_tuned")
        for file_name, overrides in {"generation_config.json": generation_config, "config.json": model_config}.items():
            path = directory / file_name
            path.write_text(json.dumps(json.loads(path.read_text()) | (overrides or {})))
        return str(directory)

    return save_with_overrides


def capture_prompt(step):
    """Return the decoder input after the start token, with language detection forced to German."""
    step.load(CPU)
    network = step._transcriber._network
    decoder_inputs = []
    network.model.decoder.register_forward_pre_hook(lambda _, inputs: decoder_inputs.append(inputs[0][0].tolist()))
    network.proj_out.register_forward_hook(
        lambda module, inputs, logits: logits.index_fill(1, torch.tensor(DE).to(logits.device), 99)
    )
    step.derive([make_tone()])
    return decoder_inputs[1]


@pytest.mark.parametrize(
    ("generation_config", "model_config", "language", "expected", "is_prompt_in_key"),
    [
        ({}, {}, None, [DE, TRANSCRIBE], False),
        ({"forced_decoder_ids": None}, {}, None, [DE, TRANSCRIBE], False),
        ({"language": "finnish", "task": "transcribe"}, {}, None, [FI, TRANSCRIBE], True),
        ({"language": "Finnish"}, {}, None, [FI, TRANSCRIBE], True),
        ({"language": "<|fi|>"}, {}, None, [FI, TRANSCRIBE], True),
        ({"language": ["fi"]}, {}, None, [FI, TRANSCRIBE], True),
        ({"language": "fi"}, {}, "en", [EN, TRANSCRIBE], False),
        ({"language": "fi"}, {}, "auto", [DE, TRANSCRIBE], False),
        ({"task": "translate"}, {}, None, [DE, TRANSLATE], True),
        ({"task": "translate"}, {}, "fi", [FI, TRANSLATE], True),
        ({"forced_decoder_ids": [[1, FI], [2, TRANSLATE], [3, NO_TIMESTAMPS]]}, {}, None, [FI, TRANSLATE], True),
        ({"forced_decoder_ids": [[1, EN], [2, TRANSLATE]], "language": "fi"}, {}, None, [FI, TRANSCRIBE], True),
        ({"forced_decoder_ids": None}, {"forced_decoder_ids": [[1, FI]]}, None, [FI, TRANSCRIBE], True),
        ({"is_multilingual": False, "language": "english"}, {}, None, [], False),
    ],
)
def test_prompt_follows_checkpoint_config(
    save_checkpoint, generation_config, model_config, language, expected, is_prompt_in_key
):
    step = Whisper(save_checkpoint(generation_config, model_config), language, precision="full")
    assert capture_prompt(step) == [*expected, NO_TIMESTAMPS]
    expected_fields = {"class", "version", "settings", "revision"} | ({"prompt"} if is_prompt_in_key else set())
    assert set(step.get_cache_key_fields(Cache())) == expected_fields


@pytest.mark.parametrize(("key", "value"), [("language", "elvish"), ("task", "sing")])
def test_unsupported_checkpoint_prompt_is_rejected(save_checkpoint, key, value):
    with pytest.raises(InputError, match=f"{key} {value!r}"):
        apply_step(Whisper(save_checkpoint({key: value})), [])


@pytest.mark.parametrize("key", ["no_timestamps_token_id", "lang_to_id", "task_to_id"])
def test_incomplete_generation_config_is_rejected(save_checkpoint, key):
    with pytest.raises(InputError, match=f"{key}.*fine_tuned"):
        apply_step(Whisper(save_checkpoint({key: None})), [])
