"""Copies of a clip at another gain, sample rate or codec are treated as exact duplicates are."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import assign_split, encode_audio, make_component, make_rows
from scipy import signal
from split_assertions import assert_same_partition, get_note, parse_integers

from affectnet import AffectData
from affectnet.data.spec import CheckpointMetadata
from affectnet.data.validation import ValidatedCorpus
from affectnet.errors import DataError
from affectnet.features import OpenSmile
from affectnet.io.audio import clips, fingerprint_index
from affectnet.io.audio.decoding import decode_audio
from affectnet.io.audio.fingerprint_index import FingerprintIndex
from affectnet.io.audio.fingerprints import compute_fingerprint, deserialize_fingerprints, serialize_fingerprints
from affectnet.models.checkpoint_validation import read_ensemble_spec
from affectnet.runs.checkpoints import DATA_KEY, load_checkpoint
from affectnet.runs.notes import NoteCode

SAMPLE_RATE = 16_000
TELEPHONE_FILTER = signal.butter(4, [300, 3400], "bandpass", fs=SAMPLE_RATE, output="sos")


def synthesize_speech(seed, seconds=1.5):
    """Return harmonics with a random pitch contour and a random envelope each."""
    rng, sample_count = np.random.default_rng(seed), int(seconds * SAMPLE_RATE)
    contours = signal.resample(rng.normal(size=(int(seconds * 8), 13)), sample_count).T
    phase = 2 * np.pi * np.cumsum(200 + 25 * contours[0]) / SAMPLE_RATE
    waveform = sum(np.exp(contours[index]) * np.sin(index * phase) / index for index in range(1, 13))
    return (0.5 * waveform / np.abs(waveform).max()).astype(np.float32)


def write_wav(waveform, rate=SAMPLE_RATE, subtype="PCM_16"):
    soundfile.write("copy.wav", waveform, rate, subtype)
    return "copy.wav"


def write_encoded(waveform, extension, codec):
    encode_audio(f"copy.{extension}", codec, SAMPLE_RATE, "mono", [waveform])
    return f"copy.{extension}"


COPY_WRITERS = {
    "half gain": lambda waveform: write_wav(waveform / 2),
    "inverted": lambda waveform: write_wav(-waveform),
    "44.1 kHz stereo": lambda waveform: write_wav(np.outer(signal.resample_poly(waveform, 441, 160), [1, 0.3]), 44_100),
    "8 bits": lambda waveform: write_wav(waveform, subtype="PCM_U8"),
    "padded": lambda waveform: write_wav(np.pad(0.7 * waveform, (9001, 5000))),
    "trimmed": lambda waveform: write_wav(0.7 * waveform[2500:-2500]),
    "inside a longer clip": lambda waveform: write_wav(np.r_[synthesize_speech(98, 9), 0.7 * waveform]),
    "telephone": lambda waveform: write_wav(signal.sosfilt(TELEPHONE_FILTER, waveform)[::2], 8000, "ULAW"),
    "mp3": lambda waveform: write_encoded(waveform, "mp3", "libmp3lame"),
    "aac": lambda waveform: write_encoded(waveform, "aac", "aac"),
}


def write_corpus(row_count=22, first_seed=0):
    rows = make_rows(row_count).assign(audio=[f"{first_seed + index}.wav" for index in range(row_count)])
    for index, path in enumerate(rows["audio"]):
        soundfile.write(path, synthesize_speech(first_seed + index), SAMPLE_RATE)
    return rows


def write_corpus_with_copy():
    """Row 7, by speaker 07, is row 0, by speaker 00, at half gain."""
    rows = write_corpus()
    rows.loc[7, "audio"] = write_wav(synthesize_speech(0) / 2)
    return rows


def validate_data(manifest, **settings):
    return AffectData(manifest, ["valence"], {"voice": OpenSmile()}, **settings).validate_corpus()


def find_pairs(waveforms):
    fingerprints = [compute_fingerprint(waveform.astype(np.float32)) for waveform in waveforms]
    return {tuple(sorted(pair)) for pair in FingerprintIndex(fingerprints).find_matches(fingerprints)}


@pytest.mark.parametrize("kind", COPY_WRITERS)
def test_copy_matches_only_its_original(kind):
    waveforms = [synthesize_speech(seed) for seed in range(5)]
    assert find_pairs([*waveforms, decode_audio(Path(COPY_WRITERS[kind](waveforms[3])))]) == {(3, 5)}


def test_short_clips_match_at_half_gain():
    waveforms = [np.random.default_rng(seed).normal(0, 0.1, 4800) for seed in range(10)]
    assert find_pairs([*waveforms, *(waveform / 2 for waveform in waveforms)]) == {
        (index, index + 10) for index in range(10)
    }


@pytest.mark.parametrize("kind", ["jingle", "room tone", "stationary tone", "clicks", "silence"])
def test_shared_component_is_not_a_duplicate(kind):
    jingle, room_tone = synthesize_speech(99, 2), np.random.default_rng(0).normal(0, 0.02, 2 * SAMPLE_RATE)
    make_waveform = {
        "jingle": lambda seed: np.r_[jingle, synthesize_speech(seed)],
        "room tone": lambda seed: np.r_[room_tone, synthesize_speech(seed), room_tone[::-1]],
        "stationary tone": lambda seed: np.sin(
            2 * np.pi * (440 + seed / 10) * np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
        ),
        "clicks": lambda seed: np.arange((seed + 9) * SAMPLE_RATE) % 1280 == 0,
        "silence": lambda seed: np.zeros(seed * 100),
    }[kind]
    assert find_pairs(map(make_waveform, range(6))) == set()


def test_channels_with_crosstalk_are_not_duplicates():
    is_first_turn = np.arange(6 * SAMPLE_RATE) // SAMPLE_RATE % 2 == 0
    speech = synthesize_speech(0, 6)
    assert find_pairs([speech * np.where(is_first_turn, 1, 0.1), speech * np.where(is_first_turn, 0.1, 1)]) == set()


def test_fingerprints_survive_serialization():
    fingerprints = [
        compute_fingerprint(synthesize_speech(seed)[:length]) for seed, length in enumerate([9000, 0, 20_000])
    ]
    restored = deserialize_fingerprints(serialize_fingerprints(fingerprints))
    assert [peaks.tolist() for peaks in restored] == [peaks.tolist() for peaks in fingerprints]


def test_verification_count_is_linear_for_many_copies(monkeypatch):
    fingerprint, calls = compute_fingerprint(synthesize_speech(0)), []
    monkeypatch.setattr(fingerprint_index, "is_same_audio", lambda *arguments: calls.append(arguments) is None)
    copies = [fingerprint.copy() for _ in range(300)]
    assert {query for query, _ in FingerprintIndex(copies).find_matches(copies)} == set(range(300))
    assert len(calls) <= 300 * fingerprint_index.MAX_CANDIDATES


def test_copies_share_a_fold_and_are_rejected_across_a_manifest_split():
    rows = write_corpus_with_copy()
    assert_same_partition(validate_data(rows).splits, 0, 7)
    assert_same_partition(validate_data(rows.drop(columns="speaker")).splits, 0, 7)
    assert_same_partition(
        validate_data({"first": rows[:5], "second": rows[5:]}, scales={"valence": [0, 100]}).splits, 0, 7
    )
    for manifest in (assign_split(rows), rows.assign(fold=rows.index % 3)):
        with pytest.raises(DataError) as error:
            validate_data(manifest)
        assert ["'u007'" in issue.message for issue in error.value.problems] == [True]
    splits = validate_data(assign_split(rows), allow_shared_audio=True).splits
    assert parse_integers(get_note(splits, NoteCode.SHARED_AUDIO)) == [1]
    assert splits.speaker_note.code == NoteCode.SPEAKER_OVERLAP


def test_segment_matches_a_separate_file():
    rows = write_corpus().assign(start=np.nan, end=np.nan)
    path = write_wav(np.r_[synthesize_speech(98), synthesize_speech(0) / 2])
    rows.loc[[6, 7], ["audio", "start", "end"]] = [[path, 0, 1.5], [path, 1.5, 3]]
    assert list(validate_data(rows).splitter.duplicates.find_audio_pairs()) == [(7, 0)]


def test_cold_run_decodes_once_and_warm_run_matches_nothing(monkeypatch):
    rows = write_corpus_with_copy()
    monkeypatch.setattr(clips, "load_samples", lambda *_: pytest.fail("A recording was decoded again."))
    validated = validate_data(rows)
    expected, clip = validated.splits.fingerprint, validated.corpus.inputs.clips[0][1]
    [cached] = clips.load_fingerprints([clip], validated.cache)
    np.testing.assert_array_equal(cached, compute_fingerprint(decode_audio(clip.recording.path)))
    monkeypatch.setattr(fingerprint_index, "is_same_audio", lambda *_: pytest.fail("Fingerprints were compared."))
    assert validate_data(rows[::-1]).splits.fingerprint == expected


@pytest.mark.slow
def test_checkpoint_recognizes_copies_and_legacy_checkpoint_keeps_its_folds(project, capsys):
    project.rows = write_corpus()
    project.data["features"] = {"voice": make_component("custom_components.Loudness")}
    checkpoint = project.fit("run", "--trainer.max_epochs", 1).checkpoint
    project.rows = write_corpus(4, first_seed=100).assign(split="test")
    project.rows.loc[2, "audio"] = COPY_WRITERS["mp3"](synthesize_speech(9))
    message = project.get_error(capsys, "--ckpt_path", checkpoint, command="test")
    assert message.startswith("1 ")
    assert "row 4: id 'u002'" in message

    stored, rows = load_checkpoint(checkpoint), write_corpus_with_copy()
    spec = read_ensemble_spec(stored)
    legacy = CheckpointMetadata.from_description(replace(spec, detects_near_duplicates=False), stored[DATA_KEY])
    validated = validate_data(rows)
    assert validated.splits.fingerprint != spec.split_fingerprint
    legacy_splits = ValidatedCorpus(validated.settings, "validate", legacy).splits
    assert legacy_splits.fingerprint == spec.split_fingerprint
    assert legacy_splits.speaker_note.code == NoteCode.SPEAKER_OVERLAP


def test_emodb_has_no_duplicates_except_added_telephone_copies(corpora):
    paths = sorted((corpora / "emodb/wav").glob("???0[12]*.wav"))
    waveforms = [soundfile.read(path)[0] for path in paths]
    copies = [decode_audio(Path(COPY_WRITERS["telephone"](waveform))) for waveform in waveforms[:30]]
    assert pd.Series([path.name[2:5] for path in paths]).nunique() == 4
    assert find_pairs(waveforms + copies) == {(index, len(paths) + index) for index in range(30)}
