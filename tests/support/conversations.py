"""Synthetic conversations whose turns are known."""

from functools import cache
from pathlib import Path

import numpy as np
import soundfile

from affectnet.inference.export.synthetic_speech import synthesize_speech

SAMPLE_RATE = 16_000
# The speaker, the start and the end in seconds. Ann's first turn touches Bob's, and her second overlaps his last.
TURNS = [("ann", 0.5, 2.5), ("bob", 2.5, 4.0), ("ann", 4.5, 7.0), ("bob", 6.0, 8.5)]
PROBABILITY_COLUMNS = "^emotion_prob_"

synthesize_turn = cache(synthesize_speech)


def create_voices(turns=TURNS):
    """Return the waveform of each speaker [speakers, samples], in the order of their first turns."""
    names = list(dict.fromkeys(name for name, _, _ in turns))
    voices = np.zeros((len(names), round((max(end for _, _, end in turns) + 0.5) * SAMPLE_RATE)), np.float32)
    for index, (name, start, end) in enumerate(turns):
        speech, offset = synthesize_turn(end - start, seed=index), round(start * SAMPLE_RATE)
        voices[names.index(name), offset : offset + len(speech)] += speech
    return voices


def write_audio(path, waveform):
    """Write ``waveform`` [samples] or [channels, samples]."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform.T, SAMPLE_RATE, "FLOAT")


def format_rttm(file_id, turns=TURNS, channels=None):
    record = "SPEAKER {} {} {:.3f} {:.3f} <NA> <NA> {} <NA> <NA>\n"
    return "".join(
        record.format(file_id, channels[name] if channels else 1, start, end - start, name)
        for name, start, end in turns
    )


def write_conversation(name="call", turns=TURNS):
    """Write NAME.wav, which is mono, and NAME.rttm. Return the waveform."""
    waveform = create_voices(turns).sum(0)
    write_audio(f"{name}.wav", waveform)
    Path(f"{name}.rttm").write_text(format_rttm(Path(name).name, turns))
    return waveform


def list_turns(table):
    return [(row.speaker, round(row.start, 3), round(row.end, 3)) for row in table.itertuples()]


def assert_same_probabilities(table, expected):
    probabilities = table.filter(regex=PROBABILITY_COLUMNS).to_numpy(float)
    assert np.isfinite(probabilities).all()
    np.testing.assert_allclose(probabilities, expected.filter(regex=PROBABILITY_COLUMNS), atol=2e-4)
