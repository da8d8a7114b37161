"""Chains of preprocessing steps, their caching, and the files that ``extract`` writes."""

import re

import numpy as np
import pandas as pd
import pytest
import soundfile
from custom_components import pop_extracted_lengths
from helpers import RAW_AUDIO, make_component, run_train_script


@pytest.fixture
def project(project, tiny):
    project.add_audio()
    project.data["derive"] = {
        "transcript": make_component("custom_components.FakeTranscriber", input="quiet"),
        "quiet": make_component("custom_components.HalveAmplitude"),
        "unused": make_component("Whisper", model="nobody/nothing"),
    }
    project.data["features"] = {
        "loud": make_component("custom_components.Loudness"),
        "soft": make_component("custom_components.Loudness", input="quiet"),
        "words": make_component("TextEncoder", model=tiny("bert"), input="transcript"),
    }
    return project


def test_required_steps_chain_and_recompute_only_modified_rows(project):
    project.data |= RAW_AUDIO
    output_directory = project.export()
    loud, soft = (pd.read_parquet(output_directory / f"features/{name}.parquet") for name in ("loud", "soft"))
    np.testing.assert_allclose(soft["x0"], loud["x0"] / 2, rtol=1e-6)
    derived = pd.read_parquet(output_directory / "derived.parquet")
    assert list(derived) == ["id", "quiet", "transcript"]
    assert set(derived["transcript"]) == {"bad day"}
    original, _ = soundfile.read(project.directory / project.rows["audio"][5], dtype="float32")
    halved, _ = soundfile.read(output_directory / derived["quiet"][5], dtype="float32")
    np.testing.assert_array_equal(halved, original / 2)
    assert len(pop_extracted_lengths("derived")) == 121

    soundfile.write(project.directory / project.rows["audio"][5], 2 * original, 16_000)
    derived = pd.read_parquet(project.export("again") / "derived.parquet")
    assert np.flatnonzero(derived["transcript"] == "good day").tolist() == [5]
    assert len(pop_extracted_lengths("derived")) == 1


@pytest.mark.slow
def test_provenance_has_word_error_rate(project):
    project.rows["text"] = ["Bad, day!"] * 100 + ["good day"] * 20 + [""]
    assert project.fit().provenance["word_error_rates"] == {"transcript": pytest.approx(20 / 240)}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_exported_features_reproduce_predictions(project, tiny, suffix, capsys):
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"), layer=1)
    expected = project.fit("direct").predictions["prediction"]
    output_directory = project.export("export", "--format", suffix)
    assert "--overwrite" in project.get_error(capsys, "--out", output_directory, "--format", suffix, command="extract")
    project.data["features"] = {
        name: make_component("FeatureTable", path=str(output_directory / f"features/{name}.{suffix}"))
        for name in project.data["features"]
    }
    np.testing.assert_array_equal(project.fit("tables").predictions["prediction"], expected)


def test_csv_export_escapes_formulas(project, chat):
    project.rows["text"] = "=sum(a1)"
    step = make_component("Rewrite", model="any", endpoint=chat.url, prompt="correct")
    project.data |= {"derive": {"rewritten": step}, "features": {}, "targets": []}
    derived = pd.read_csv(project.export("export", "--format", "csv") / "derived.csv")
    assert set(derived["rewritten"]) == {"'=SUM(A1)"}


@pytest.mark.slow
def test_ranks_divide_steps_and_on_the_fly_reuses_them(project):
    run_train_script(*project.write_arguments("extract", "--trainer.devices", 2))
    assert len(pop_extracted_lengths("derived")) == 121
    precomputed = project.fit("precomputed", "--trainer.max_epochs", 1)
    on_the_fly = project.fit("on_the_fly", "--trainer.max_epochs", 1, "--data.on_the_fly", "true")
    assert not pop_extracted_lengths("derived")
    np.testing.assert_allclose(on_the_fly.predictions["prediction"], precomputed.predictions["prediction"], rtol=1e-2)


@pytest.mark.parametrize(
    ("section", "name", "component", "pattern"),
    [
        ("derive", "quiet", make_component("custom_components.HalveAmplitude", input="quiet"), r"step 'quiet'"),
        ("features", "soft", make_component("OpenSmile", input="transcript"), r"'soft'.*audio.*'transcript'.*text"),
        ("features", "soft", make_component("OpenSmile", input="quite"), r"column 'quite'"),
        ("features", "tags", make_component("Morphosyntax"), r"'tags'.*data\.derive.*'parse'.*Trankit"),
    ],
    ids=["cycle", "wrong kind", "unknown column", "no parser"],
)
def test_invalid_chain_fails_before_any_step(project, capsys, section, name, component, pattern):
    project.data[section][name] = component
    assert re.search(pattern, project.get_error(capsys))
    assert not pop_extracted_lengths("derived")


def test_step_name_cannot_shadow_manifest_column(project, capsys):
    project.rows["transcript"] = "good"
    assert re.search(r"column 'transcript'.*data\.derive", project.get_error(capsys))


def test_layers_of_one_encoder_share_forward_pass(project, tiny, capsys):
    project.data["features"] = {
        f"layer{layer}": make_component("TextEncoder", model=tiny("bert"), layer=layer) for layer in (0, 1)
    }
    single_layer = pd.read_parquet(project.export() / "features/layer1.parquet")
    assert "Extracting layer1" not in capsys.readouterr().err
    project.data["features"] = {"all": make_component("TextEncoder", model=tiny("bert"))}
    all_layers = pd.read_parquet(project.export("all") / "features/all.parquet")
    assert all_layers.shape == (121, 1 + 3 * 32)
    np.testing.assert_array_equal(all_layers.filter(like="layer1_"), single_layer.drop(columns="id"))
