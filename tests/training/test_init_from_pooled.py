"""``model.init_from`` with a model on pooled features, such as the ready model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import yaml
from helpers import Project, RunOutput, assign_split, make_component, make_rows, select_rows
from lightning.pytorch import Callback, Trainer
from scipy.optimize import minimize
from scipy.special import log_softmax

import affectnet
from affectnet import AffectData, EndToEndModel, InputError, Predictor
from affectnet.cli import main
from affectnet.data.targets import make_target
from affectnet.features import Columns, Context, FeatureTable, SpeechEncoder
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.models.end_to_end.prior import OutputMap
from affectnet.models.end_to_end.prior_fitting import _fit_output_map, match_classes
from affectnet.models.end_to_end.source_features import SourceFeatures
from affectnet.models.stacked.outputs import ClassificationOutput
from affectnet.runs.checkpoints import load_checkpoint


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The checkpoint of a probe that predicts joy, anger and sadness from the columns a and b."""
    rows = assign_split(make_rows(440, seed=1))
    data = AffectData(rows, ["emotion"], {"ab": Columns(["a", "b"])}, cache_dir=tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0")
        run = affectnet.fit(data, affectnet.LinearProbe(), out=tmp_path_factory.mktemp("source"), report=False)
    return run.path / "model.ckpt"


@pytest.fixture
def adapting(project, source):
    """A project that names no model class, and whose new heads stay random, so that only the source can predict."""
    project.rows = assign_split(make_rows(330, seed=2))
    project.data |= {"targets": ["emotion"], "features": {"c": make_component("Columns", names=["c"])}}
    project.config["model"] = {"init_from": str(source), "learning_rate": 0, "projection_width": 4}
    project.config["trainer"]["max_epochs"] = 1
    return project


@pytest.fixture
def spoken(project, tiny_pretrained):
    """A project of synthetic speech with two of the ready model's classes and one other, and no features."""
    labels = ["Angry", "sad", "bored"] * 6
    splits = np.repeat(["train", "dev", "test"], 6)
    project.rows = pd.DataFrame({"audio": [f"{index}.wav" for index in range(18)], "mood": labels, "split": splits})
    project.rows = project.rows.assign(speaker=splits + np.tile(["1", "2"], 9), valence=np.linspace(0.5, 9, 18))
    for index, name in enumerate(project.rows["audio"]):
        soundfile.write(name, synthesize_speech(1 + 0.02 * index, seed=100 + index), 16_000)
    project.config["data"] = project.data = {"manifest": "manifest.csv", "targets": ["mood", "valence"]}
    project.config["model"] = {"init_from": "pretrained", "projection_width": 4}
    project.config["trainer"]["max_epochs"] = 1
    return project


def read_config(run):
    return yaml.safe_load((run.directory / "config.yaml").read_text())


def assert_predicts_as_in_fit(model_path, project, run, target):
    table = Predictor(model_path).predict(project.rows.query("split == 'test'"))
    expected = select_rows(run.predictions, split="test", fold="all", target=target)
    probabilities = expected.filter(like="prob_").dropna(axis=1)
    np.testing.assert_allclose(table[f"{target}_" + probabilities.columns], probabilities, atol=1e-4)
    return table


@pytest.mark.parametrize(
    ("name", "classes", "expected"),
    [
        ("mood", ["ANG", "calm", "Happy"], {"ANG": 0, "Happy": 1}),
        ("mood", ["happy", "joy"], {"happy": 1, "joy": 1}),
        ("mood", ["high", "low"], {}),
        ("Level", ["LOW", "medium"], {"LOW": 4}),
    ],
)
def test_classes_match_by_emotion_alias_or_within_a_target(name, classes, expected):
    source_targets = [
        make_target("emotion", ["anger", "happiness"]),
        make_target("valence"),
        make_target("level", ["high", "low"]),
    ]
    assert match_classes(make_target(name, classes), source_targets) == expected


def test_output_map_is_the_penalized_maximum_likelihood_estimate():
    random = np.random.default_rng(0)
    logits, labels = 3 * random.normal(size=(40, 2)) + 5, random.integers(3, size=40)
    logits[labels == 1, 0] += 4
    inputs = (logits - logits.mean(0)) / np.sqrt(logits.var(0).mean())
    identity, precisions = np.array([[0, 1, 0], [0, 0, 1]]), np.array([1, 5, 5])

    def compute_outputs(parameters):
        return inputs @ (identity * np.exp(parameters[9]) + parameters[:6].reshape(2, 3)) + parameters[6:9]

    def compute_objective(parameters):
        penalty = (precisions * parameters[:6].reshape(2, 3) ** 2).sum() + (parameters[6:] ** 2).sum()
        return penalty / 2 - log_softmax(compute_outputs(parameters), axis=1)[np.arange(40), labels].sum()

    output_map, source_outputs = OutputMap(2, 3), torch.tensor(logits).float()
    target, source_target = make_target("mood", ["bored", "angry", "sad"]), make_target("emotion", ["anger", "sadness"])
    layer = ClassificationOutput(1, 3, class_weight_power=0, calibrate=True)
    _fit_output_map(output_map, target, [source_target], source_outputs, torch.tensor(labels).float(), layer)
    expected = compute_outputs(minimize(compute_objective, np.zeros(10)).x)
    np.testing.assert_allclose(output_map(source_outputs), expected, atol=0.01)


def test_source_predicts_renamed_classes_and_ratings_without_any_training(adapting, source, capsys):
    adapting.rows["mood"] = adapting.rows["emotion"].replace({"joy": "Happy", "sadness": "gloomy"})
    adapting.data["targets"] = ["mood", "valence"]
    adapting.config["model"]["init_from"] = shutil.copy(source, "source.ckpt")
    run = adapting.fit()
    assert run.get_score("uar") > 0.8 and run.get_score("ccc") > 0.85
    assert "2 of the 3 classes of mood: Happy as joy, anger. Unmatched: gloomy." in capsys.readouterr().err
    config = read_config(run)
    assert config["model"]["class_path"] == "EndToEndModel" and list(config["data"]["features"]) == ["c", "ab"]

    Path("source.ckpt").unlink()
    assert_predicts_as_in_fit(run.checkpoint, adapting, run, "mood")
    tested = adapting.run("test", "tested", "--ckpt_path", run.checkpoint)
    assert tested.get_score("ccc") == pytest.approx(run.get_score("ccc"), abs=1e-5)


@pytest.mark.slow
def test_weight_of_uninformative_source_is_reduced(adapting):
    adapting.rows["emotion"] = np.where(adapting.rows["c"] > 0, "anger", "joy")
    adapting.config["model"] |= {"learning_rate": 0.02, "projection_width": 32}
    run = adapting.fit("run", "--trainer.max_epochs=8")
    assert load_checkpoint(run.checkpoint)["state_dict"]["networks.0.prior.maps.0.mixing_weight"] < 0.45
    assert run.get_score("uar") > 0.85


@pytest.mark.slow
def test_ensemble_of_networks_is_a_source_in_mixed_precision(adapting):
    source_project = Project(Path("other").absolute())
    source_project.directory.mkdir()
    source_project.rows, source_project.data["targets"] = make_rows(220, seed=1), ["arousal", "emotion"]
    source_project.config["model"]["fusion"] = "affectnet.models.GatedFusion"
    affectnet.export(source_project.fit().checkpoint, "export")
    adapting.data["targets"] = ["emotion", "arousal"]
    run = adapting.fit("run", "--model.init_from=export", "--trainer.precision=bf16-mixed")
    assert run.get_score("uar") > 0.8 and run.get_score("ccc") > 0.8
    assert_predicts_as_in_fit(run.checkpoint, adapting, run, "emotion")


@pytest.mark.slow
def test_test_labels_do_not_affect_the_model(adapting):
    first = load_checkpoint(adapting.fit("first").checkpoint)["state_dict"]
    is_test = adapting.rows["split"] == "test"
    adapting.rows.loc[is_test, "emotion"] = adapting.rows.loc[is_test, "emotion"].to_numpy()[::-1]
    torch.testing.assert_close(load_checkpoint(adapting.fit("second").checkpoint)["state_dict"], first, rtol=0, atol=0)


@pytest.mark.slow
def test_export_report_and_further_fit_keep_the_source(adapting):
    run = adapting.fit("run", "--report=true")
    assert "which stayed frozen" in " ".join((run.directory / "report.html").read_text().split())
    directory = affectnet.export(run.checkpoint, "export")
    assert_predicts_as_in_fit(directory, adapting, run, "emotion")
    (member,) = json.loads((directory / "affectnet.json").read_text())["checkpoint"]["members"]
    assert not any(value for key, value in member["prior"]["layout"].items() if key.startswith("seen_"))
    assert adapting.fit("further", "--model.init_from=export").get_score("uar") > 0.8

    rows = adapting.rows.query("split == 'train'").assign(speaker="all").drop(columns="split")
    predictor = Predictor(directory)
    expected, centered = predictor.predict(rows), predictor.predict(rows.eval("a = a + 1"), center="speaker")
    assert (centered["emotion"] == expected["emotion"]).mean() > 0.9


@pytest.mark.slow
def test_interrupted_fit_resumes_to_the_same_weights(adapting, source):
    class Interrupt(Callback):
        def on_train_epoch_start(self, trainer, module):
            if module.member_count == 2 and trainer.current_epoch == 1 and not Path("last.ckpt").exists():
                raise KeyboardInterrupt

    data = AffectData(make_rows(), ["emotion"], folds=2)
    model, options = (
        EndToEndModel(init_from=source, epochs=3),
        {"report": False, "trainer": {"callbacks": [Interrupt()]}},
    )
    with pytest.raises(KeyboardInterrupt):
        affectnet.fit(data, model, out="resumed", **options)
    shutil.copy("resumed/model.ckpt", "last.ckpt")
    assert load_checkpoint("last.ckpt")["unfinished"]
    runs = [affectnet.fit(data, model, out=name, **options) for name in ("resumed", "whole")]
    assert "checkpoint" in runs[0].provenance
    torch.testing.assert_close(*(load_checkpoint(run.path / "model.ckpt")["state_dict"] for run in runs))


@pytest.mark.slow
def test_ablation_uses_the_source_only_with_its_features(adapting):
    adapting.config["trainer"]["devices"] = 1
    run = adapting.run("ablate", "ablation", "--report=true")
    scores = {features: run.get_score("uar", features=features) for features in ("c", "ab", "c+ab")}
    assert scores["c"] < 0.5 and min(scores["ab"], scores["c+ab"]) > 0.8

    adapting.rows["emotion"] = np.where(adapting.rows["c"] > 0, "anger", "joy")
    options = ["--study.subsets=[[c]]", "--model.learning_rate=0.02"]
    best_config = yaml.safe_load(
        (adapting.run("ablate", "other", *options).directory / "best/emotion.yaml").read_text()
    )
    assert best_config["model"]["init_from"] is None


@pytest.mark.slow
def test_sweep_compares_the_source_with_none(adapting, source):
    adapting.config["trainer"]["devices"] = 1
    adapting.config["model"] = make_component("EndToEndModel", learning_rate=0)
    adapting.config["study"] = {"vary": {"model.init_from": [None, str(source)]}}
    run = adapting.run("sweep", "sweep")
    assert run.get_score("uar", setting=f"model.init_from={source}") > 0.8
    assert run.get_score("uar", setting="model.init_from=null") < 0.7


@pytest.mark.slow
def test_source_does_not_read_a_column_that_is_the_new_target(adapting):
    adapting.data["targets"] = ["a"]
    run = adapting.fit()
    assert "prior" not in load_checkpoint(run.checkpoint)["affectnet"]["members"][0]


def test_own_trainer_needs_the_source_features(source):
    data, model = AffectData(make_rows(), ["emotion"], {"ab": Columns(["c"])}), EndToEndModel(init_from=source)
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    with pytest.raises(InputError, match=r"lacks the feature 'ab'.*add_source_features"):
        trainer.fit(model, data)
    assert list(model.add_source_features(data).settings.features) == ["ab", "source_ab"]
    assert list(data.settings.features) == ["ab"]


def test_missing_features_are_added_and_equal_ones_are_reused():
    def create_entry(class_name, **arguments):
        return {"class": class_name, "arguments": arguments, "changes": {}, "state": None}

    entries = {
        "before": create_entry("Context", of="voice"),
        "voice": create_entry("SpeechEncoder", model="owner/encoder", layer=3, revision="abc"),
        "table": create_entry("FeatureTable", path="old.csv"),
    }
    checkpoint = {"AffectData": {"recipe": json.dumps({"features": entries, "steps": {}})}}

    def add_features(input_names, **features):
        data = SourceFeatures(checkpoint, input_names, "The source").add_to_data(AffectData("m.csv", [], features))
        return data.settings

    tuned = SpeechEncoder("owner/encoder", layer=3, trainable_layers=1)
    settings = add_features(["voice"], mine=tuned)
    assert list(settings.features) == ["mine"] and settings.inputs is None
    assert (settings.features["mine"].revision, settings.features["mine"].trainable_layers) == ("abc", 1)
    assert tuned.revision is None
    for other in (SpeechEncoder("owner/encoder", layer=2), SpeechEncoder("owner/encoder", layer=3, revision="def")):
        settings = add_features(["before"], voice=other)
        assert settings.inputs == ["voice", "before"] and settings.features["before"].of == "source_voice"
        assert isinstance(settings.features["before"], Context)
    assert add_features(["table"], table=FeatureTable("new.csv")).features["table"].path.name == "new.csv"
    with pytest.raises(InputError, match=r"'table' \(FeatureTable\).*config.yaml of its run"):
        add_features(["table"])


@pytest.mark.slow
def test_rows_of_the_source_are_rejected_as_test_rows(project, tiny, capsys):
    project.add_audio()
    project.data |= {"features": {"level": make_component("custom_components.Loudness")}, "trim_pauses": False}
    project.config["model"] = make_component("LinearProbe")
    project.config["model"] = {"init_from": str(project.fit("source").checkpoint)}
    assert "was trained or validated on the same recording" in project.get_error(capsys)
    project.data["features"] = {}
    assert "needs your files or code" in project.get_error(capsys)


@pytest.mark.slow
def test_ready_model_needs_no_features_and_exports_to_onnx(spoken, capsys):
    main(spoken.write_arguments("check"))
    assert "2 of the 3 classes of mood: Angry as anger, sad as sadness. Unmatched: bored" in capsys.readouterr().out
    run = spoken.fit("run", "--report=true")
    assert "source_training_corpus" not in run.provenance["note_codes"]
    assert "the ready model of affectnet" in " ".join((run.directory / "report.html").read_text().split())
    assert read_config(run)["model"]["init_from"] == "pretrained"
    main(["fit", "--config=run/config.yaml", "--out=again", "--report=false"])
    pd.testing.assert_frame_equal(RunOutput("again").predictions, run.predictions)

    onnxruntime = pytest.importorskip("onnxruntime")
    directory = affectnet.export(run.checkpoint, "export", onnx=True)
    table = assert_predicts_as_in_fit(directory, spoken, run, "mood")
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    (scores,) = session.run(["mood"], {"audio": soundfile.read("12.wav", dtype="float32")[0][None]})
    np.testing.assert_allclose(scores.ravel(), table.filter(like="_prob_").iloc[0], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("frozen_weight", [0.5, 0])
def test_ready_model_joins_another_fine_tuned_encoder(spoken, tiny, frozen_weight):
    spoken.data["features"] = {"voice": make_component("SpeechEncoder", model=tiny("wavlm"), trainable_layers="all")}
    spoken.config["model"] |= {"pooling": "attentive", "fusion": "cross_attention", "frozen_weight": frozen_weight}
    run = spoken.fit()
    assert list(run.provenance["features"]) == ["voice", "source_voice"]
    assert_predicts_as_in_fit(run.checkpoint, spoken, run, "mood")


@pytest.mark.slow
def test_rows_of_the_ready_models_corpora_get_a_warning(spoken, capsys):
    new_names = {12: "03a01Fa.wav", 13: "1001_DFA_ANG_XX.wav", 14: "BanglaSER/1.wav", 15: "demodb/1.wav"}
    for row, name in (new_names | {0: "08a01Wa.wav"}).items():
        Path(name).parent.mkdir(exist_ok=True)
        spoken.rows.loc[row, "audio"] = shutil.move(f"{row}.wav", name)
    expected = "trained on CREMA-D (1 rows), BanglaSER (1 rows), EmoDB (1 rows)"
    main(spoken.write_arguments("check"))
    output = capsys.readouterr().out
    assert expected in output and "No problems" not in output
    run = spoken.fit()
    for provenance in (run.provenance, spoken.run("test", "tested", "--ckpt_path", run.checkpoint).provenance):
        (note_index,) = provenance["note_codes"]["source_training_corpus"]
        assert expected in provenance["notes"][note_index]
