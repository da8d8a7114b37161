"""Context, earlier turns and centring see the speakers of ``--speakers``, separately for each recording."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import soundfile
from conversations import SAMPLE_RATE, TURNS, assert_same_probabilities, write_conversation
from dialogue_rows import assert_close, make_dialogues
from helpers import RAW_AUDIO, make_component, make_tone

from affectnet import InputError, Predictor
from affectnet.derive import Transform
from affectnet.features.tokenization import TruncatingTokenizer
from affectnet.inference import scoring

OTHER_TURNS = [("bob", 0.2, 1.9), ("cem", 2, 3.8), ("bob", 4, 5.4), ("ann", 5.5, 7.7), ("bob", 8, 9)]


class DurationTranscriber(Transform):
    reads, writes = ("audio",), "text"

    def __init__(self, model, language, revision):
        self.input = "audio"

    def derive(self, inputs):
        return [["good", "bad day", "very", "day"][len(clip) // 1600 % 4] for clip in inputs]


def write_recordings():
    """Write two recordings that share speaker names, and return the manifest that lists their turns explicitly."""
    parts = []
    for name, turns in {"a": TURNS, "b": OTHER_TURNS}.items():
        write_conversation(name, turns)
        rows = pd.DataFrame(turns, columns=["speaker", "start", "end"])
        parts.append(rows.assign(audio=f"{name}.wav", dialogue=name, speaker=name + rows["speaker"]))
    return pd.concat(parts, ignore_index=True)


def configure_dialogues(project, features):
    rows = make_dialogues(dialogues_per_session=2, turn_count=6)
    project.rows = rows.assign(split=np.array(["train", "train", "train", "dev", "test"])[rows["session"]])
    project.data["features"] = features
    project.config["trainer"]["max_epochs"] = 2


def test_center_option_groups_by_recording_and_speaker(tiny_pretrained, caplog):
    rows, predictor = write_recordings(), Predictor(tiny_pretrained)
    table = predictor.predict(["a.wav", "b.wav"], speakers=".", center="speaker")
    assert table["centered_on"].tolist() == [2, 2, 2, 2, 3, 1, 3, 1, 3]
    assert_same_probabilities(table, predictor.predict(rows, center="speaker"))
    assert "no speaker" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("center", [None, "speaker"])
def test_context_and_trained_centering_equal_those_of_an_explicit_manifest(project, monkeypatch, center):
    features = {"now": make_component("custom_components.Loudness"), "before": make_component("Context", of="now")}
    configure_dialogues(project, features)
    project.data |= RAW_AUDIO | {"center": center}
    project.add_audio()
    for index, path in enumerate(project.rows["audio"]):
        soundfile.write(path, make_tone(200 + index, 0.3 + index % 7 / 3) * (1 + index % 9) / 9, SAMPLE_RATE)
    rows, predictor = write_recordings(), Predictor(project.fit().checkpoint, trust=True)
    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 2)
    expected = predictor.predict(rows)["valence"]
    assert expected.notna().all()
    assert not np.allclose(predictor.predict(rows.drop(columns="speaker"))["valence"], expected)

    table = predictor.predict(["a.wav", "b.wav"], speakers=".", timeline="{name}.png")
    assert_close(table["valence"], expected)
    halves = pd.DataFrame({"audio": ["b.wav", "a.wav", "a.wav"], "start": [0, 4, 0], "end": [9, 9, 4]})
    assert_close(predictor.predict(halves, speakers=".").sort_values(["audio", "start"])["valence"], expected)


@pytest.mark.slow
def test_earlier_turns_of_a_text_encoder_have_their_speakers(project, tiny, monkeypatch):
    configure_dialogues(project, {"words": make_component("TextEncoder", model=tiny("bert"), context_turns=3)})
    project.config["model"] = make_component("EndToEndModel")
    rows, predictor = write_recordings(), Predictor(project.fit().checkpoint)
    with pytest.raises(InputError, match=r"--speakers needs recordings.*--transcribe"):
        predictor.predict("a.wav", "good", speakers="a.rttm")

    monkeypatch.setattr("affectnet.inference.trained_model.Whisper", DurationTranscriber)
    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 2)
    # The tiny vocabulary lacks the speakers' labels, so they are checked before tokenisation.
    with mock.patch.object(
        TruncatingTokenizer, "encode_segments", autospec=True, side_effect=TruncatingTokenizer.encode_segments
    ) as spy:
        table = predictor.predict(["a.wav", "b.wav"], speakers=".", transcribe="durations")
    labels = {"".join(text[0] for text in history) for call in spy.call_args_list for history in call.args[1]}
    assert {history for history in labels if len(history) == 4} == {"BABA", "BCBA", "CABA"}
    rows = rows.drop(columns="audio").assign(text=table["text"])
    assert_close(table["valence"], predictor.predict(rows)["valence"])


@pytest.mark.slow
def test_model_with_a_value_for_each_row_is_refused(project):
    project.add_audio()
    project.data |= RAW_AUDIO
    project.data["features"]["loudness"] = make_component("custom_components.Loudness")
    with pytest.raises(InputError, match="`speakers` cannot be used, as 'ab' has one value per row"):
        Predictor(project.fit().checkpoint, trust=True).predict(project.rows, speakers="channels")
