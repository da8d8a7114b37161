"""Long recordings: atypical voices get rows, and sound without a row is reported."""

import numpy as np
import pandas as pd
import pytest
import soundfile
from custom_components import Loudness

import affectnet
from affectnet.cli import main
from benchmarks.support.degradations import raise_pitch, synthesize_whisper

SAMPLE_RATE = 16_000
PAUSE_SECONDS = 1.5


@pytest.fixture(scope="module")
def checkpoint(corpora, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    paths = sorted(corpora.glob("emodb/wav/??a0[24][WN]*.wav"))[:30]
    rows = pd.DataFrame({"audio": paths, "speaker": [path.name[:2] for path in paths], "valence": np.arange(30) / 30})
    data = affectnet.AffectData(rows, ["valence"], {"loudness": Loudness()}, folds=2, seeds=1, cache_dir=directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)  # Loudness writes a log to the working directory.
        run = affectnet.fit(data, affectnet.LinearProbe(), out="run", trainer={"accelerator": "cpu"}, report=False)
    return run.path / "model.ckpt"


def write_recording(clips):
    """Write recording.wav with a pause after each of ``clips``, over faint noise, and return their times [clips, 2]."""
    waveform = np.concatenate([np.pad(clip, (0, int(PAUSE_SECONDS * SAMPLE_RATE))) for clip in clips])
    noise = np.random.default_rng(0).normal(0, 1e-4, waveform.size)
    soundfile.write("recording.wav", waveform + noise, SAMPLE_RATE, "FLOAT")
    durations = np.array([clip.size / SAMPLE_RATE for clip in clips])
    ends = np.cumsum(durations + PAUSE_SECONDS) - PAUSE_SECONDS
    return np.column_stack([ends - durations, ends])


def test_whispered_and_shouted_speech_get_rows(checkpoint, corpora):
    neutral, angry = (soundfile.read(corpora / f"emodb/wav/{name}.wav")[0] for name in ("03a02Nc", "14a04Wb"))
    whispered, shouted = synthesize_whisper(neutral, np.random.default_rng(0)), raise_pitch(angry, 2)
    times = write_recording([neutral, whispered, shouted] * 2)
    table = affectnet.Predictor(checkpoint, trust=True).predict("recording.wav")
    np.testing.assert_allclose(table[["start", "end"]], times, atol=0.35)
    assert table["valence"].notna().all()
    assert table.attrs["unscored_sound"] == []


def test_noise_is_reported_as_unscored_sound(checkpoint, corpora, capsys):
    speech = soundfile.read(corpora / "emodb/wav/03a02Nc.wav")[0]
    times = write_recording([speech, np.random.default_rng(1).normal(0, 0.05, 5 * SAMPLE_RATE), speech])
    table = affectnet.Predictor(checkpoint, trust=True).predict("recording.wav")
    np.testing.assert_allclose(table[["start", "end"]], times[[0, 2]], atol=0.35)
    (interval,) = table.attrs["unscored_sound"]
    assert interval["id"] == "recording.wav"
    assert [interval["start"], interval["end"]] == pytest.approx(times[1], abs=0.04)

    capsys.readouterr()
    main(["predict", f"--ckpt_path={checkpoint}", "--input=recording.wav", "--out=predictions.parquet", "--trust"])
    assert f"{interval['start']:.1f} to {interval['end']:.1f} s" in capsys.readouterr().err
