"""``fit`` on ``best/TARGET.yaml`` reproduces the predictions of the model that the study ranked first."""

import numpy as np
import pytest
import yaml
from dialogue_rows import make_dialogues
from helpers import RAW_AUDIO, RunOutput, make_component, select_rows

import affectnet
from affectnet.cli import main
from affectnet.errors import InputError
from affectnet.features import Columns


def assert_best_config_reproduces_study(project, features, target="valence"):
    """Run ``ablate`` on one subset, and ``fit`` on its best config. Return that config's data section and the fit."""
    project.config["study"]["subsets"] = [features]
    project.config["trainer"]["max_epochs"] = 2
    project.data["folds"] = 2
    study = project.run("ablate", "study")
    config_path = study.directory / f"best/{target}.yaml"
    main(["fit", "--config", str(config_path), "--out", "best", "--report", "false"])
    fit = RunOutput("best")
    expected, actual = (select_rows(run.predictions, target=target) for run in (study, fit))
    assert set(actual["features"]) == {"+".join(features)}
    assert actual[["id", "fold", "split"]].equals(expected[["id", "fold", "split"]])
    column = "prediction" if target == "valence" else "prob_joy"
    np.testing.assert_allclose(actual[column].astype(float), expected[column].astype(float), rtol=1e-4)
    return yaml.safe_load(config_path.read_text())["data"], fit


def test_best_config_keeps_context_source_out_of_the_inputs(project):
    rows = make_dialogues(dialogues_per_session=1)
    project.rows = rows.assign(split=np.where(rows["session"] < 2, "test", "train"))
    project.data["features"]["before"] = make_component("Context", of="ab")
    data_config, fit = assert_best_config_reproduces_study(project, ["before"])
    assert list(data_config["features"]) == ["before", "ab"]
    assert data_config["inputs"] == ["before"]
    actual = affectnet.Predictor(fit.checkpoint).predict(project.rows.query("split == 'test'"))
    expected = select_rows(fit.predictions, split="test", fold="all")["prediction"]
    np.testing.assert_allclose(actual["valence"], expected, rtol=1e-5)


def test_best_config_skips_the_rows_that_an_unused_feature_lacks(project):
    project.rows.loc[7:, ["id", "c"]].rename(columns={"c": "measure"}).to_csv("table.csv", index=False)
    project.data["features"]["table"] = make_component("FeatureTable", path="table.csv")
    project.data["skip_bad_rows"] = True
    _, fit = assert_best_config_reproduces_study(project, ["ab"])
    main(["test", "--config", "best/config.yaml", "--ckpt_path", str(fit.checkpoint), "--report", "false"])
    assert len(affectnet.Predictor(fit.checkpoint).predict(project.rows[["a", "b"]])) == 121


def test_best_config_keeps_the_rows_of_another_target_in_the_folds(project):
    project.data |= {"targets": {"valence": "regression", "emotion": ["anger", "joy"]}, "other_labels": "drop"}
    assert_best_config_reproduces_study(project, ["ab"], "emotion")


@pytest.mark.slow
def test_best_config_without_audio_inputs_keeps_the_augmented_copies(project):
    project.rows = project.rows[:44].copy()
    project.add_audio()
    project.data["features"]["loudness"] = make_component("custom_components.Loudness")
    project.data |= RAW_AUDIO | {"augment": {"copies": 1}}
    study = project.run("ablate", "study", "--study.subsets", "[ab]", "--data.folds", 2)
    fit = affectnet.Run("study", trust=True).fit_best()
    np.testing.assert_allclose(fit.predictions["prediction"], study.predictions["prediction"], rtol=1e-4)


@pytest.mark.parametrize("inputs", [[], ["a", "a"], ["b"]])
def test_invalid_inputs_are_rejected(project, inputs):
    with pytest.raises(InputError, match=r"data\.inputs"):
        affectnet.AffectData(project.rows, ["valence"], {"a": Columns(["a"])}, inputs=inputs)
