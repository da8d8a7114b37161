"""The default detector keeps emotional speech, rejects stationary sound, and ignores room tone around a clip."""

import numpy as np
import pytest
import soundfile
import torch
from scipy import ndimage, signal

from affectnet.features.pipeline.derivation import AudioPreprocessor
from affectnet.features.vad import detection, silero
from affectnet.features.vad.detection import AudioPreprocessingConfig, detect_speech, split_into_frames
from affectnet.features.vad.frame_filters import TimeAxis, compute_moving_max, compute_moving_mean
from affectnet.io.cache import MemoryCache
from benchmarks.support.degradations import (
    extract_pauses,
    generate_stationary_sounds,
    make_recorded_room_tone,
    raise_pitch,
    synthesize_whisper,
)

SAMPLE_RATE = 16_000
PREPROCESSOR = AudioPreprocessor(trim_pauses=True, normalize_level=True, vad="hybrid")


def read_clips(corpora, pattern):
    clips = [soundfile.read(path, dtype="float32")[0] for path in sorted(corpora.glob(pattern))]
    assert clips
    return clips


def compute_speech_mask(waveform):
    (result,), mask = PREPROCESSOR.analyze_waveforms([waveform.astype(np.float32)]), np.zeros(waveform.size, bool)
    for start, stop in result["spans"]:
        mask[start:stop] = result["has_speech"]
    return mask


def compute_retained_energy(context, waveform):
    """Return the fraction of the energy of ``waveform`` that is kept when it follows ``context``."""
    mask = compute_speech_mask(np.concatenate([context, waveform]))[len(context) :]
    return np.sum(waveform[mask] ** 2) / np.sum(waveform**2)


def synthesize_scream(pitch, vibrato_depth):
    times = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(pitch * (1 + vibrato_depth * np.sin(2 * np.pi * 6 * times))) / SAMPLE_RATE
    return 0.2 * sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 7000 // pitch))


VOICE_TRANSFORMS = {
    "child": lambda clip: raise_pitch(clip, 1.5),
    "shout": lambda clip: raise_pitch(clip, 2),
    "shriek": lambda clip: raise_pitch(clip, 3),
    "clipped shout": lambda clip: (10 * raise_pitch(clip, 1.5)).clip(-1, 1),
    "whisper": lambda clip: synthesize_whisper(clip, np.random.default_rng(0)),
    "50 dB quieter": lambda clip: clip / 316,
}


@pytest.mark.parametrize("name", VOICE_TRANSFORMS)
def test_atypical_voice_is_kept_alone_and_after_normal_speech(corpora, name):
    context = np.pad(read_clips(corpora, "emodb/wav/13a01Nb.wav")[0], (0, SAMPLE_RATE))
    for clip in map(VOICE_TRANSFORMS[name], read_clips(corpora, "emodb/wav/1[346]a01W?.wav")):
        assert compute_retained_energy([], clip) > 0.95
        assert compute_retained_energy(context, clip) > 0.95


@pytest.mark.parametrize(
    "pattern",
    [
        "cremad/audio/10[27]9_IEO_FEA_HI.opus",
        "cremad/audio/1079_IEO_HAP_HI.opus",
        "banglaser/audio/03-01-03-02-03-03-30.opus",
        "ased/audio/s4-06-01-01-27.opus",
        "ased/audio/s4-0[67]-01-01-48.opus",
        "emovo/audio/tri-m1-d2.opus",
    ],
)
def test_real_screams_crying_and_whispers_are_kept(corpora, pattern):
    for clip in read_clips(corpora, pattern):
        assert compute_retained_energy([], clip) > 0.9


@pytest.mark.parametrize("pitch", [400, 900, 1400])
def test_sustained_scream_is_kept_and_constant_pitch_is_rejected(pitch):
    assert compute_speech_mask(synthesize_scream(pitch, 0.05)).mean() > 0.8
    assert not compute_speech_mask(synthesize_scream(pitch, 0)).any()


@pytest.mark.parametrize(("seconds", "rms", "padding"), [(0.5, 0.3, 0), (3, 1e-5, 0), (1, 0.05, SAMPLE_RATE + 77)])
def test_stationary_sound_is_rejected(seconds, rms, padding):
    sounds = generate_stationary_sounds(seconds, np.random.default_rng(0))
    assert [name for name, sound in sounds.items() if compute_speech_mask(np.pad(rms * sound, padding)).any()] == []


def test_speech_at_0_db_snr_is_kept(corpora):
    for clip in read_clips(corpora, "emodb/wav/1[346]a02N?.wav"):
        noise = generate_stationary_sounds(clip.size / SAMPLE_RATE, np.random.default_rng(0))["pink noise"]
        assert np.sum(clip[compute_speech_mask(clip + clip.std() * noise)] ** 2) > 0.9 * np.sum(clip**2)


@pytest.mark.parametrize("relative_level", [-50, -35])
def test_room_tone_barely_changes_trimmed_duration(corpora, relative_level):
    add_room_tone = make_recorded_room_tone(
        extract_pauses(read_clips(corpora, "cremad/audio/10?1_DFA_ANG*")), relative_level
    )
    errors = [
        abs(
            compute_speech_mask(add_room_tone(clip, np.random.default_rng(index))).sum()
            - compute_speech_mask(clip).sum()
        )
        / SAMPLE_RATE
        for index, clip in enumerate(read_clips(corpora, "emodb/wav/1[1-4]a04[FN]?.wav"))
    ]
    assert np.median(errors) < 0.005
    assert max(errors) < 0.1


def test_block_size_does_not_change_detection(corpora, monkeypatch):
    clips = [np.pad(raise_pitch(clip, 2), (0, SAMPLE_RATE)) for clip in read_clips(corpora, "emodb/wav/1?a01W?.wav")]
    frames = split_into_frames(torch.from_numpy(np.concatenate(clips)))
    expected = detect_speech(frames, "hybrid")
    monkeypatch.setattr(detection, "FRAMES_PER_BLOCK", 70)
    monkeypatch.setattr(silero, "FRAMES_PER_BLOCK", 70)
    assert detect_speech(frames, "hybrid").tolist() == expected.tolist()


def test_cache_key_includes_vad_only_when_relevant():
    def get_key_fields(trim_pauses, vad):
        return AudioPreprocessor(trim_pauses, True, vad).get_cache_key_fields(MemoryCache())

    assert get_key_fields(True, "hybrid") == get_key_fields(True, "silero") | {"vad": "hybrid"}
    assert get_key_fields(True, "silero")["settings"] == {"trim_pauses": True, "normalize_level": True}
    assert "vad" not in get_key_fields(True, "silero")
    assert get_key_fields(False, "hybrid") == get_key_fields(False, "silero")


@pytest.mark.parametrize("length", [1, 4, 50])
def test_moving_filters_match_scipy(length):
    values = torch.randn(3, length, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(compute_moving_max(values, 3), ndimage.maximum_filter1d(values, 7, mode="nearest"))
    expected = ndimage.uniform_filter1d(values, 7, mode="constant")
    np.testing.assert_allclose(compute_moving_mean(values, 3), expected, atol=1e-6)
    expected /= ndimage.uniform_filter1d(np.ones(length), 7, mode="constant")
    time = TimeAxis(torch.ones(3, length, dtype=torch.bool))
    np.testing.assert_allclose(time.compute_moving_mean(values, 3, zero_pad=False), expected, atol=1e-6)


@pytest.mark.slow
def test_onnx_preprocessing_matches_pytorch(corpora):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    from affectnet.inference.export.onnx_tracing import OPSET, trace_audio_preprocessing

    graph = trace_audio_preprocessing(AudioPreprocessingConfig(True, True, "hybrid"))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (clip,) = read_clips(corpora, "emodb/wav/13a01Wb.wav")
    waveforms = [np.pad(transform(clip), 7001) for transform in VOICE_TRANSFORMS.values()]
    waveforms += [np.tile(np.concatenate(waveforms), 6), synthesize_scream(900, 0.05), synthesize_scream(900, 0)]
    for waveform in (
        waveform.astype(np.float32) for waveform in [*waveforms, clip[:1], clip[:700], np.zeros(SAMPLE_RATE)]
    ):
        (result,) = PREPROCESSOR.analyze_waveforms([waveform])
        expected = np.concatenate([waveform[start:stop] for start, stop in result["spans"]])
        actual, has_speech = session.run(None, {graph.input[0].name: waveform})
        assert has_speech == result["has_speech"]
        np.testing.assert_allclose(actual, (expected - result["offset"]) * result["gain"], atol=1e-4)


def generate_signal_tones():
    times = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    key_pitches = np.random.default_rng(0).choice([[697, 1209], [770, 1477], [852, 1336], [941, 1209]], 15)
    return {
        "sweep": signal.chirp(times, 100, 3, 4000, "logarithmic"),
        "siren": np.sin(2 * np.pi * np.cumsum(800 + 300 * np.sin(2 * np.pi * times)) / SAMPLE_RATE),
        "DTMF": np.concatenate(
            [np.pad(np.sin(2 * np.pi * np.outer(times[:2000], pair)).sum(1), (0, 1200)) for pair in key_pitches]
        ),
        "150 Hz harmonics": sum(np.sin(2 * np.pi * 150 * harmonic * times) / harmonic for harmonic in range(1, 9)),
    }


@pytest.mark.parametrize("noise_rms", [0, 1e-3])
def test_signal_tones_are_rejected(noise_rms):
    noise = np.random.default_rng(0).normal(0, noise_rms, 5 * SAMPLE_RATE)
    tones = generate_signal_tones()
    assert [
        name for name, tone in tones.items() if compute_speech_mask(np.pad(0.1 * tone, SAMPLE_RATE) + noise).any()
    ] == []


def test_speech_over_signal_tone_is_kept(corpora):
    for clip in read_clips(corpora, "emodb/wav/1[346]a02N?.wav"):
        for tone in generate_signal_tones().values():
            mask = compute_speech_mask(clip + clip.std() * np.resize(tone / tone.std(), clip.size) / 2)
            assert np.sum(clip[mask] ** 2) > 0.9 * np.sum(clip**2)
