"""The name ``pretrained``, and the commands that use the ready model when no checkpoint is named."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import ROOT, assign_split
from tiny_pretrained import CARD, EMOTIONS

import affectnet
from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.cli.parser import resolve_relative_paths
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.runs.checkpoints import load_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def recording():
    soundfile.write("clip.wav", synthesize_speech(2.0, seed=100), 16_000)
    return "clip.wav"


def test_predict_defaults_to_ready_model(tiny_pretrained, recording):
    expected = Predictor(tiny_pretrained).predict(recording)
    assert expected[[f"emotion_prob_{name}" for name in EMOTIONS]].sum(axis=1).item() == pytest.approx(1)
    pd.testing.assert_frame_equal(Predictor().predict(recording), expected)
    for options in ([], ["--ckpt_path", "pretrained"]):
        main(["predict", "--input", recording, "--out", "table.parquet", "--overwrite", *options])
        pd.testing.assert_frame_equal(
            pd.read_parquet("table.parquet").filter(like="emotion"), expected.filter(like="emotion")
        )


def test_local_model_named_pretrained_is_ambiguous(tiny_pretrained):
    def get_checkpoint_version(source):
        return load_checkpoint(source, allow_export=True)["affectnet"]["version"]

    ready_version = get_checkpoint_version(None)
    Path("pretrained").mkdir()  # A directory that holds no model is not a candidate.
    assert get_checkpoint_version("pretrained") == ready_version

    shutil.copytree(ROOT / "tests/stored_exports/1/export", "pretrained", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"names both the ready model and .* Write \./pretrained"):
        get_checkpoint_version("pretrained")
    assert get_checkpoint_version("./pretrained") == get_checkpoint_version(Path("pretrained")) != ready_version
    assert get_checkpoint_version(None) == ready_version


def test_local_model_beside_config_is_ambiguous():
    Path("configs/pretrained").mkdir(parents=True)
    assert resolve_relative_paths({"init_from": "pretrained"}, Path("configs")) == {"init_from": "pretrained"}
    Path("configs/pretrained/model.ckpt").touch()
    with pytest.raises(InputError, match="names both the ready model and"):
        resolve_relative_paths({"init_from": "pretrained"}, Path("configs"))
    resolved = resolve_relative_paths({"init_from": "./pretrained"}, Path("configs"))
    assert resolved == {"init_from": str(Path("configs/pretrained").absolute())}


def test_export_defaults_to_ready_model_and_keeps_its_card(tiny_pretrained, recording):
    onnxruntime = pytest.importorskip("onnxruntime")
    main(["export", "--out", "ready", "--onnx"])
    card = Path("ready/README.md").read_text()
    assert card.startswith(CARD)
    assert "## ONNX" in card
    samples = soundfile.read(recording, dtype="float32")[0]
    (probabilities,) = onnxruntime.InferenceSession("ready/model.onnx").run(["emotion"], {"audio": samples[None]})
    np.testing.assert_allclose(probabilities, Predictor().predict(recording).filter(like="_prob_"), atol=1e-3)


def test_card_of_derived_model_has_notices_of_ready_model(tiny_pretrained, project):
    project.rows = assign_split(project.rows[:22])
    project.add_audio()
    project.data |= {"targets": ["emotion"]}
    project.config["model"] = {"init_from": "pretrained", "projection_width": 4}
    project.config["trainer"]["max_epochs"] = 1
    card = (affectnet.export(project.fit().checkpoint, "derived") / "README.md").read_text()
    assert card.endswith("whose card has these notices.\n\nCredit the synthesiser.\n")
