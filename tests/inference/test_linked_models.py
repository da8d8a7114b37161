"""Exports that refer to their pretrained models on the hub, and exports of exports."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import RAW_AUDIO, ROOT, Project, make_component
from hub_server import HubServer, compute_sha1
from huggingface_hub import constants

import affectnet
from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.io.stock_models import STOCK_MODEL_MEGABYTES
from affectnet.runs import exports
from affectnet.runs.schemas import EXPORT_FORMAT

pytestmark = pytest.mark.slow

ENCODER = "someone/encoder"
COMMIT = compute_sha1(f"{ENCODER}0".encode())


class LinkedExport(NamedTuple):
    directory: Path
    encoder_directory: Path
    recording: Path
    expected_valence: float


@pytest.fixture(scope="module")
def linked(tmp_path_factory, tiny):
    """An export of a model with one encoder from the hub, and one from a local directory."""
    home = tmp_path_factory.mktemp("linked")
    encoder_directory = Path(shutil.copytree(tiny("whisper"), home / "encoder"))
    (encoder_directory / "README.md").write_text("---\nlicense: apache-2.0\n---\nA model.")
    project = Project(home)
    project.rows = project.rows[:33]
    project.add_audio()
    project.data |= RAW_AUDIO | {"folds": 2, "cache_dir": str(home / "cache")}
    project.data["features"] = {
        "remote": make_component("SpeechEncoder", model=ENCODER, layer=1),
        "local": make_component("SpeechEncoder", model=tiny("wav2vec2"), layer=1),
    }
    project.config["model"] = make_component("LinearProbe", clip_ratings=False)
    recording = home / project.rows["audio"][0]
    with pytest.MonkeyPatch.context() as patch, HubServer(patch, home / "downloads") as server:
        patch.setenv("PL_GLOBAL_SEED", "0")  # A fit overwrites it.
        server.repositories[ENCODER] = encoder_directory
        checkpoint = project.fit().checkpoint
        main(["export", "--ckpt_path", str(checkpoint), "--out", str(home / "export"), "--link_models"])
        valence = Predictor(checkpoint).predict(recording)["valence"].item()
    return LinkedExport(home / "export", encoder_directory, recording, valence)


@pytest.fixture
def hub(monkeypatch, tmp_path, linked):
    """A hub with the encoder, for a recipient who has downloaded nothing."""
    with HubServer(monkeypatch, tmp_path / "downloads") as server:
        server.repositories[ENCODER] = linked.encoder_directory
        yield server


@pytest.fixture
def stock_encoder(monkeypatch):
    monkeypatch.setitem(STOCK_MODEL_MEGABYTES, (ENCODER, COMMIT), 1234)


def assert_predicts_as_checkpoint(linked, source, **options):
    table = Predictor(source, **options).predict(linked.recording)
    assert table["valence"].item() == pytest.approx(linked.expected_valence, abs=1e-4)


def test_only_hub_models_are_linked(linked):
    assert [path.name for path in (linked.directory / "models").iterdir()] == ["local"]
    card = (linked.directory / "README.md").read_text()
    assert f"| {ENCODER} at {COMMIT[:10]}, which is downloaded from the Hugging Face hub | apache-2.0," in card
    assert "--trust" in card


def test_link_to_other_than_stock_model_needs_trust(linked, hub):
    for load in (Predictor, lambda source: affectnet.export(source, "copy")):
        with pytest.raises(InputError, match=f"loads {ENCODER} at {COMMIT} from the hub.*--trust"):
            load(linked.directory)
    assert hub.requests == []
    assert_predicts_as_checkpoint(linked, linked.directory, trust=True)


def test_first_use_announces_download_and_later_use_makes_no_request(linked, hub, stock_encoder, capsys):
    arguments = ["predict", "--ckpt_path", str(linked.directory), "--input", str(linked.recording)]
    main(arguments)
    first_output = capsys.readouterr()
    assert f"Downloading {ENCODER} (1,234 MB) to {hub.cache_directory}." in first_output.err
    assert all(COMMIT in request for request in hub.requests)
    hub.stop_responding()
    main(arguments)
    second_output = capsys.readouterr()
    assert (hub.requests, second_output.err, second_output.out) == ([], "", first_output.out)
    assert_predicts_as_checkpoint(linked, linked.directory)


def test_missing_encoder_without_network_names_remedy(linked, hub, stock_encoder, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=rf"needs the encoder {ENCODER} \(1,234 MB\).*affectnet export --out DIR"):
        Predictor(linked.directory)


@pytest.mark.parametrize(
    "changes",
    [
        {"arguments": {"model": ENCODER, "revision": "main"}},
        {"arguments": {"model": "../encoder", "revision": COMMIT}},
        {"arguments": {"model": "/encoder", "revision": COMMIT}},
        {"class": "Trankit"},
        {"stored": True},
    ],
)
def test_invalid_link_is_rejected_even_with_trust(linked, hub, changes):
    index_path = Path(shutil.copytree(linked.directory, "copy"), exports.INDEX_FILE)
    index = json.loads(index_path.read_text())
    index["data"]["recipe"]["features"]["remote"] |= changes
    index_path.write_text(json.dumps(index))
    with pytest.raises(InputError, match="has a link that is not to a Hub commit"):
        Predictor("copy", trust=True)
    assert hub.requests == []


def test_local_directory_cannot_replace_linked_model(linked, hub, stock_encoder):
    shutil.copytree(linked.encoder_directory, ENCODER)
    with pytest.raises(InputError, match="would be loaded instead"):
        Predictor(linked.directory)


def test_export_of_linked_ready_model_is_self_contained(linked, hub, stock_encoder, monkeypatch):
    monkeypatch.setattr(exports, "PRETRAINED_DIRECTORY", linked.directory)
    main(["export", "--out", "offline"])
    card = Path("offline/README.md").read_text()
    original_card = (linked.directory / "README.md").read_text()
    assert card.startswith(original_card)
    assert f"| {ENCODER} at {COMMIT[:10]}, in `models/remote` | apache-2.0," in card.removeprefix(original_card)

    shutil.rmtree(hub.cache_directory)
    hub.stop_responding()
    assert_predicts_as_checkpoint(linked, "offline")
    affectnet.export("offline", "offline", overwrite=True)
    assert_predicts_as_checkpoint(linked, "offline")
    assert hub.requests == []


def test_export_of_hub_export_keeps_its_card(linked, hub, stock_encoder):
    hub.repositories["someone/emotions"] = linked.directory
    card = (affectnet.export("someone/emotions", "copy", link_models=True) / "README.md").read_text()
    assert card.startswith((linked.directory / "README.md").read_text())
    assert_predicts_as_checkpoint(linked, "copy")


def test_card_that_links_to_local_file_is_not_copied(linked, hub, stock_encoder):
    Path("private.txt").write_text("private")
    card_path = Path(shutil.copytree(linked.directory, "received"), "README.md")
    card_path.unlink()
    card_path.symlink_to(Path("private.txt").absolute())
    with pytest.raises(InputError, match="symbolic link to a path outside the export"):
        affectnet.export("received", "copy")
    assert not Path("copy").exists()


def test_invalid_export_arguments_are_rejected():
    with pytest.raises(InputError, match="mutually exclusive"):
        affectnet.export(out="copy", onnx=True, link_models=True)
    with pytest.raises(InputError, match=r"export\(out=DIRECTORY\)"):
        affectnet.export("copy")


@pytest.mark.parametrize("export_format", range(1, EXPORT_FORMAT + 1))
def test_export_of_stored_export_reproduces_its_predictions(export_format):
    directory = ROOT / "tests/stored_exports" / str(export_format)
    table = Predictor(affectnet.export(directory / "export", "copy")).predict(directory / "rows.csv")
    columns = ["valence", "emotion_prob_joy"]
    np.testing.assert_allclose(table[columns], pd.read_csv(directory / "predicted.csv")[columns], atol=1e-4)
