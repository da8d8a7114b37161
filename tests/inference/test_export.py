"""The contents of an export, its validation when it is loaded, and its agreement with the checkpoint."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import ROOT, Project, RunOutput, make_component, make_tone
from hub_server import HubServer

import affectnet
from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.inference.export import exporter, pretrained_models
from affectnet.inference.export.contents import PretrainedModel
from affectnet.runs.exports import INDEX_FILE, UNFINISHED_INDEX_FILE
from affectnet.runs.schemas import EXPORT_FORMAT

STORED_EXPORTS = ROOT / "tests/stored_exports"
REPOSITORY = "someone/emotions"
CPU = torch.device("cpu")


class ExportedRun(NamedTuple):
    run: RunOutput
    directory: Path
    rows: pd.DataFrame
    expected_predictions: pd.DataFrame


def assert_same_predictions(table, expected):
    assert (table["error"] == "").all()
    pd.testing.assert_frame_equal(table, expected, atol=1e-5, rtol=1e-6)


def edit_json(path, edit):
    content = json.loads(Path(path).read_text())
    edit(content)
    Path(path).write_text(json.dumps(content))


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def read_weight_names(path):
    return " ".join(safetensors.torch.load_file(path))


def save_encoder(encoder, directory):
    """Save the truncated model of ``encoder``, and return its directory."""
    pretrained_models.save_pretrained_model(PretrainedModel("truncated", {"feature": encoder}), directory)
    return directory / "truncated"


@pytest.fixture(scope="module")
def exported(tmp_path_factory, tiny):
    """A run and its export. The pretrained models and the word list that it was trained with are deleted."""
    home = tmp_path_factory.mktemp("authors-home")
    whisper, bert = (str(shutil.copytree(tiny(name), home / name)) for name in ("whisper", "bert"))
    (home / "whisper/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nA model.")
    (home / "norms.csv").write_text("word,score\ngood,1\nbad,-1\n")

    project = Project(home)
    project.rows = project.rows[:44].assign(speaker=[f"person-{index % 11}" for index in range(44)])
    project.add_audio()
    project.data |= {"audio_root": str(home), "cache_dir": str(home / "cache")}
    project.data |= {"targets": ["valence", "emotion"], "folds": 2, "trim_pauses": False}
    project.data["features"] = {
        "low": make_component("SpeechEncoder", model=whisper, layer=0),
        "high": make_component("SpeechEncoder", model=whisper, layer=1, pooling="mean_std"),
        "words": make_component("TextEncoder", model=bert),
        "norms": make_component("Lexicon", path=str(home / "norms.csv")),
        "smile": make_component("OpenSmile", feature_set="GeMAPSv01b"),
    }
    project.config["model"]["loss"] = {"ratings": {"class_path": "user_parts.huber"}}
    project.config["trainer"]["max_epochs"] = 1
    run = project.fit()

    rows = project.rows[:4].assign(audio=[str(home / path) for path in project.rows["audio"][:4]])
    expected_predictions = Predictor(run.checkpoint, cache_dir=home / "cache").predict(rows)
    main(["export", "--ckpt_path", str(run.checkpoint), "--out", str(home / "export")])
    shutil.rmtree(whisper)
    shutil.rmtree(bert)
    (home / "norms.csv").unlink()
    return ExportedRun(run, home / "export", rows, expected_predictions)


@pytest.fixture
def export_copy(exported):
    return Path(shutil.copytree(exported.directory, "copy"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HubServer(monkeypatch, tmp_path / "downloads") as server:
        yield server


@pytest.fixture
def checkpoint(project):
    """The checkpoint of a model without pretrained components."""
    project.config["trainer"]["max_epochs"] = 1
    return project.fit().checkpoint


def test_copied_export_matches_checkpoint_without_hub_requests(exported, export_copy, hub):
    exported.rows.to_csv("rows.csv", index=False)
    main(["predict", "--ckpt_path", str(export_copy), "--input", "rows.csv", "--out", "new.parquet"])
    assert_same_predictions(pd.read_parquet("new.parquet"), exported.expected_predictions)
    assert hub.requests == []


def test_export_stores_each_model_once_without_unused_layers(exported):
    assert list_file_names(exported.directory / "models") == ["low", "words"]
    weight_names = read_weight_names(exported.directory / "models/low/model.safetensors")
    assert "encoder.layers.0." in weight_names
    assert "encoder.layers.1." not in weight_names
    assert "decoder" not in weight_names
    state_dict = torch.load(exported.run.checkpoint)["state_dict"]
    assert safetensors.torch.load_file(exported.directory / "ensemble.safetensors").keys() == state_dict.keys()
    with pytest.raises(InputError, match="layer 1"):
        SpeechEncoder(str(exported.directory / "models/low")).load(CPU)


def test_export_omits_row_ids_and_local_paths(exported):
    content = b"".join(path.read_bytes() for path in exported.directory.rglob("*") if path.is_file())
    checkpoint = torch.load(exported.run.checkpoint)
    digest_sets = [value for value in checkpoint["affectnet"]["layout"].values() if isinstance(value, str)]
    digests = [digest[:12] for digest_set in digest_sets for digest in digest_set.split()]
    assert len(digests) > 40
    private_strings = ["authors-home", "pytest-", "person-", "u001", exported.rows["text"][3], "user_parts"]
    private_strings += [*digests, checkpoint["AffectData"]["manifest"]]
    assert [text for text in private_strings if text.encode() in content] == []


def test_model_card_reports_scores_class_counts_and_licenses(exported):
    card = (exported.directory / "README.md").read_text()
    for row in exported.run.read_statistics("result").query("metric in ('ccc', 'uar')").itertuples():
        assert f"| {row.value:.3f} | {row.low:.3f} to {row.high:.3f} |" in card
    manifest = pd.read_csv(exported.directory.parent / "manifest.csv")
    assert f"joy ({(manifest['emotion'] == 'joy').sum()})" in card
    assert "`models/low` | cc-by-nc-4.0, says its model card: **no commercial use**" in card
    assert "`models/words` | **Unknown.**" in card
    assert "audEERING's research licence: **no commercial use**" in card


def test_model_card_has_no_scores_without_run_directory(checkpoint):
    directory = affectnet.export(shutil.copy(checkpoint, "model.ckpt"), "export")
    assert "No test scores were found" in (directory / "README.md").read_text()


def test_hub_export_downloads_only_listed_files_once(exported, export_copy, hub):
    (export_copy / "model.onnx").write_text("Not needed.")
    (export_copy / "setup.py").write_text("raise SystemExit")
    hub.repositories[REPOSITORY] = export_copy
    assert_same_predictions(Predictor(REPOSITORY).predict(exported.rows), exported.expected_predictions)
    assert not {"model.onnx", "setup.py"} & set(hub.pop_downloaded_files())

    hub.stop_responding()
    Predictor(REPOSITORY)
    Predictor(next(hub.cache_directory.glob("*emotions/snapshots/*")))
    assert hub.requests == []


def test_hub_repository_without_export_is_rejected(export_copy, hub):
    hub.repositories["someone/other"] = export_copy / "models/words"
    with pytest.raises(InputError, match=r"someone/other.*affectnet\.json"):
        Predictor("someone/other")
    with pytest.raises(InputError, match="someone/absent"):
        Predictor("someone/absent")


def test_mistyped_local_path_is_not_sent_to_hub(hub):
    Path("exports").mkdir()
    with pytest.raises(InputError, match="exports/typo"):
        Predictor("exports/typo")
    assert hub.requests == []


def get_text_encoder(index):
    return index["data"]["recipe"]["features"]["words"]


@pytest.mark.parametrize(
    ("edit", "expected_pattern"),
    [
        (lambda index: index.update(format=EXPORT_FORMAT + 1, version="9.0"), r"affectnet 9\.0"),
        (lambda index: index.pop("settings"), r"affectnet\.json.*'settings'"),
        (lambda index: index["checkpoint"]["layout"]["features"][0].pop("width"), r"affectnet\.json.*'width'"),
        (lambda index: index["files"].append("models/../../notes.txt"), r"'models/\.\./\.\./notes\.txt'"),
        (lambda index: index["files"].append("models/words/pytorch_model.bin"), r"'models/words/pytorch_model\.bin'"),
        (lambda index: index["files"].append("models/words/vocab.txt"), r"copy/models/words/vocab\.txt"),
        (lambda index: get_text_encoder(index)["arguments"].update(model="../bert"), r"'words'.*'\.\./bert'"),
        (lambda index: get_text_encoder(index).update(stored=False), "'words'.*'models/words'"),
        (lambda index: get_text_encoder(index)["arguments"].update(input={"__path__": "a"}), "'words'.*__path__"),
        (lambda index: get_text_encoder(index).update({"class": "custom_components.Loudness"}), "--trust"),
        (lambda index: get_text_encoder(index).update(changes={"model": "../bert"}), "--trust"),
        (lambda index: index["settings"].update(head={"class_path": "user_parts.UnbatchableHead"}), "--trust"),
    ],
    ids=[
        "later_format",
        "missing_section",
        "missing_key",
        "parent_path",
        "pickle",
        "missing_file",
        "external_model",
        "unstored_model",
        "path_argument",
        "custom_class",
        "changed_attribute",
        "custom_head",
    ],
)
def test_modified_index_is_rejected(export_copy, edit, expected_pattern):
    edit_json(export_copy / INDEX_FILE, edit)
    with pytest.raises(InputError, match=expected_pattern):
        Predictor(export_copy)


@pytest.mark.parametrize(
    ("file_name", "key", "value"),
    [("config.json", "attn_implementation", "someone/kernel"), ("tokenizer_config.json", "vocab_file", "../notes.txt")],
)
def test_unsafe_key_in_model_config_is_rejected(export_copy, file_name, key, value):
    edit_json(export_copy / "models/words" / file_name, lambda config: config.update({key: value}))
    with pytest.raises(InputError, match=f"'{key}'.*{file_name}"):
        Predictor(export_copy)


def test_unlisted_model_file_is_rejected(export_copy):
    (export_copy / "models/words/adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"'words'.*adapter_config\.json"):
        Predictor(export_copy)


def test_external_symlink_is_rejected(export_copy):
    weights_path = export_copy / "ensemble.safetensors"
    weights_path.rename("external")
    weights_path.symlink_to(Path("external").absolute())
    with pytest.raises(InputError, match=r"ensemble\.safetensors.*link"):
        Predictor(export_copy)


def test_truncated_weights_are_rejected(export_copy):
    weights_path = export_copy / "ensemble.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-9])
    with pytest.raises(InputError, match="SafetensorError"):
        Predictor(export_copy)


@pytest.mark.slow
def test_export_includes_models_of_steps_and_classifiers(project, tiny):
    whisper, demucs = shutil.copytree(tiny("transcriber"), "whisper"), shutil.copy(tiny("demucs"), "demucs.pt")
    project.rows = project.rows[:12].assign(speaker=list("abcdef") * 2)
    project.add_audio()
    project.data |= {"folds": 2, "trim_pauses": False}
    project.data["derive"] = {
        "clean": make_component("Demucs", model=demucs, wet=0.5),
        "transcript": make_component("Whisper", model=whisper, language="fi"),
        "corrected": make_component("Rewrite", model=tiny("chat"), prompt="correct", max_tokens=2, on_failure="keep"),
    }
    project.data["features"] = {
        "voice": make_component("SpeechEncoder", model=whisper, layer=1, input="clean"),
        "words": make_component("TextEncoder", model=tiny("sentiment"), input="transcript"),
        "mood": make_component("TextClassifier", model=tiny("sentiment"), input="corrected"),
    }
    checkpoint = project.fit("run", "--trainer.max_epochs", 1).checkpoint
    expected = Predictor(checkpoint).predict(project.rows[:2])
    directory = affectnet.export(checkpoint, "export")

    edit_json(Path(whisper, "config.json"), lambda config: config.update(dropout=0.5))
    with pytest.raises(InputError, match=r"'voice' \(SpeechEncoder\).*whisper"):
        affectnet.export(checkpoint, "export_of_changed_model")
    shutil.rmtree(whisper)
    Path(demucs).unlink()
    assert_same_predictions(Predictor(directory).predict(project.rows[:2]), expected)
    assert list_file_names(directory / "models") == ["clean", "corrected", "voice", "words"]


@pytest.mark.parametrize(
    ("encoder_class", "model_name"),
    [
        *(
            (SpeechEncoder, name)
            for name in ("wav2vec2-pre-norm", "wavlm", "data2vec", "w2v-bert", "exhubert", "xls-r")
        ),
        *((TextEncoder, name) for name in ("deberta", "modernbert-masked")),
    ],
)
def test_truncated_encoder_reproduces_lower_layers(tiny, tmp_path, encoder_class, model_name):
    inputs = ["good day" if encoder_class is TextEncoder else make_tone()]
    directory = save_encoder(encoder_class(tiny(model_name), layer=1), tmp_path)
    complete, truncated = encoder_class(tiny(model_name)), encoder_class(str(directory), layer=1)
    complete.load(CPU)
    truncated.load(CPU)
    np.testing.assert_array_equal(truncated.extract(inputs)[0], complete.extract(inputs)[0][:2])
    weight_names = read_weight_names(directory / "model.safetensors")
    assert "layers.1.attn" not in weight_names
    assert "encoder.layers.1." not in weight_names
    assert "encoder.layer.1." not in weight_names


def test_truncation_preserves_automatic_precision(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained_models, "LARGE_MODEL_PARAMETER_COUNT", 1000)
    monkeypatch.setattr("affectnet.runtime.inference.has_fast_bfloat16", lambda: True)
    directory = save_encoder(TextEncoder(tiny("bert"), layer=0), tmp_path)
    encoder = TextEncoder(str(directory), layer=0)
    encoder.load(CPU)
    assert encoder.runtime.is_half_precision


def test_export_omits_feature_table_and_requires_file(project):
    project.rows[["id", "c"]].to_csv("table.csv", index=False)
    project.data["features"]["c"] = make_component("FeatureTable", path="table.csv")
    checkpoint = project.fit("run", "--trainer.max_epochs", 1).checkpoint
    directory = affectnet.export(checkpoint, "export")
    assert str(project.directory) not in (directory / INDEX_FILE).read_text()

    rows, files = project.rows.drop(columns="c"), {"c": "table.csv"}
    with pytest.raises(InputError, match="--file c=PATH"):
        Predictor(directory).predict(rows)
    expected = Predictor(checkpoint).predict(rows, files=files)
    assert_same_predictions(Predictor(directory).predict(rows, files=files), expected)


def test_export_omits_optimizer_and_scheduler(project):
    project.config["model"] |= {"optimizer": "SGD", "lr_scheduler": make_component("StepLR", step_size=1)}
    directory = affectnet.export(project.fit().checkpoint, "export")
    settings = json.loads((directory / INDEX_FILE).read_text())["settings"]
    assert (settings["optimizer"], settings["lr_scheduler"]) == (None, None)


def test_rewrite_with_endpoint_is_not_exportable(project, chat, tiny):
    project.rows = project.rows[:33]
    project.data["derive"] = {"corrected": make_component("Rewrite", model="any", prompt="correct", endpoint=chat.url)}
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"), input="corrected")}
    checkpoint = project.fit("run", "--trainer.max_epochs", 1).checkpoint
    with pytest.raises(InputError, match=r"'derive\.corrected' \(Rewrite\).*endpoint"):
        affectnet.export(checkpoint, "new/export")
    assert not Path("new").exists()


def test_export_does_not_overwrite_other_directory(checkpoint):
    with pytest.raises(InputError, match=f"{checkpoint.parent}.*--out"):
        affectnet.export(checkpoint, checkpoint.parent, overwrite=True)


def test_existing_export_is_replaced_only_by_complete_export_with_overwrite(checkpoint, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    directory = affectnet.export(checkpoint, "exports/existing")
    (directory / "README.md").write_text("Edited.")
    (directory / "notes.txt").write_text("A user's file.")
    expected_paths = sorted(Path("exports").rglob("*"))
    with pytest.raises(InputError, match="--overwrite"):
        affectnet.export(checkpoint, directory)

    with monkeypatch.context() as patch:
        patch.setattr(exporter, "write_model_card", interrupt)
        for output_directory in (directory, "exports/new"):
            with pytest.raises(KeyboardInterrupt):
                affectnet.export(checkpoint, output_directory, overwrite=True)
    assert sorted(Path("exports").rglob("*")) == expected_paths
    assert (directory / "README.md").read_text() == "Edited."

    main(["export", "--ckpt_path", str(checkpoint), "--out", str(directory), "--overwrite"])
    assert sorted(Path("exports").rglob("*")) == expected_paths
    assert "## Scores" in (directory / "README.md").read_text()


def test_unfinished_export_is_rejected(checkpoint):
    directory = affectnet.export(checkpoint, "export")
    (directory / INDEX_FILE).rename(directory / UNFINISHED_INDEX_FILE)
    with pytest.raises(InputError, match=r"export.*affectnet\.json"):
        Predictor(directory)


@pytest.mark.slow
def test_overwrite_keeps_user_files_in_model_directories(project, tiny):
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"))}
    affectnet.export(project.fit("first").checkpoint, "export")
    Path("export/models/words/notes.txt").write_text("A user's file.")
    project.data["features"] = {"other": make_component("TextEncoder", model=tiny("bert"))}
    affectnet.export(project.fit("second").checkpoint, "export", overwrite=True)
    assert list_file_names("export/models/words") == ["notes.txt"]


@pytest.mark.parametrize("release", ["0.1.0", "0.3.0"])
@pytest.mark.slow
def test_export_of_old_checkpoint_reproduces_its_predictions(release):
    release_directory = ROOT / "tests/stored" / release
    directory = affectnet.export(release_directory / "run/model.ckpt", "export")
    table = Predictor(directory).predict(release_directory / "manifest.csv").set_index("id")
    stored_predictions = pd.read_parquet(release_directory / "run/predictions.parquet")
    expected = stored_predictions.query("split == 'test' and target == 'valence'")
    np.testing.assert_allclose(table["valence"][expected["id"]], expected["prediction"].astype(float), atol=1e-3)
    assert "| valence | CCC |" in (directory / "README.md").read_text()


# From format 5, they link to a model on the hub.
@pytest.mark.parametrize(
    "export_format",
    [pytest.param(number, marks=pytest.mark.slow if number >= 5 else ()) for number in range(1, EXPORT_FORMAT + 1)],
)
def test_stored_export_reproduces_its_predictions(export_format):
    """Never change the files under stored_exports/. A new format gets a new directory."""
    directory = STORED_EXPORTS / str(export_format)
    table = Predictor(directory / "export").predict(directory / "rows.csv")
    columns = ["valence", "emotion_prob_joy"]
    np.testing.assert_allclose(table[columns], pd.read_csv(directory / "predicted.csv")[columns], atol=1e-4)
