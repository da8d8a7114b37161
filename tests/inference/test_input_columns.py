"""The identifying columns of the input, which predict repeats on every output row."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import Project, make_component, make_tone

from affectnet import Predictor
from affectnet.cli import main

SAMPLE_RATE = 16_000
ROWS = pd.DataFrame(
    {
        "id": ["first", "missing", "last"],
        "audio": ["clips/03_a.wav", "clips/absent.wav", "clips/nested/10_b.wav"],
        "speaker": ["03", "Ann", ""],
        "corpus": ["north", "north", "south"],
        "dialogue": ["d1", "d1", "d2"],
        "turn": ["1", "2", "1"],
    }
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("input_columns")
    project = Project(directory)
    project.add_audio()
    project.data |= {"features": {"loud": make_component("custom_components.Loudness")}, "cache_dir": str(directory)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())  # A fit stores its seed there.
        patch.chdir(directory)  # Loudness writes a log to the working directory.
        return project.fit().checkpoint


@pytest.fixture
def predictor(checkpoint):
    Path("clips/nested").mkdir(parents=True)
    for path in ROWS["audio"][::2]:
        soundfile.write(path, make_tone(seconds=1), SAMPLE_RATE)
    return Predictor(checkpoint, trust=True)


def test_command_keeps_manifest_columns_on_unscored_rows(checkpoint, predictor):
    ROWS.rename(columns=str.capitalize).to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit):
        main(["predict", f"--ckpt_path={checkpoint}", "--input=rows.csv", "--out=out.csv", "--trust"])
    table = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    pd.testing.assert_frame_equal(table.iloc[:, : ROWS.shape[1]], ROWS)
    assert (table["valence"] == "").tolist() == [False, True, False]


def test_numeric_dataframe_columns_keep_dtype(predictor):
    rows = ROWS.assign(speaker=[3, 4, 10], turn=[1, 2, 1])[::-1]
    pd.testing.assert_frame_equal(predictor.predict(rows)[list(rows)], rows.reset_index(drop=True))


@pytest.mark.parametrize("options", [{}, {"window": 5}], ids=["utterances", "windows"])
def test_segments_repeat_columns_of_input_row(predictor, options):
    soundfile.write(ROWS["audio"][0], make_tone(seconds=11), SAMPLE_RATE)
    table = predictor.predict(ROWS, **options)
    assert (table["id"] == "first").sum() >= 3
    pd.testing.assert_frame_equal(table[list(ROWS)].drop_duplicates(ignore_index=True), ROWS)


def test_audio_column_has_file_paths_and_is_empty_for_arrays(predictor):
    paths = ROWS["audio"][::2].tolist()
    table = predictor.predict("clips", speaker_pattern=r"(\d+)_")
    assert table[["audio", "speaker"]].to_dict("list") == {"audio": paths, "speaker": ["03", "10"]}
    assert predictor.predict([paths[1], make_tone()], sample_rate=SAMPLE_RATE)["audio"].tolist() == [paths[1], ""]
    assert list(predictor.predict(make_tone(), sample_rate=SAMPLE_RATE))[:2] == ["id", "valence"]


def test_prediction_replaces_input_column_named_like_target(project):
    project.rows["corpus"] = np.where(project.rows["a"] > 0, "north", "south")
    project.data["targets"] = ["corpus"]
    table = Predictor(project.fit().checkpoint).predict(project.rows.assign(corpus="unknown", audio="unread.wav"))
    assert list(table)[:4] == ["id", "audio", "speaker", "corpus"]
    assert set(table["corpus"]) == {"north", "south"}
