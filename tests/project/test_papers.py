"""Run both papers' configs on generated corpora in the published layouts, with small random models."""

import shutil

import pandas as pd
import pytest
import yaml
from corpus_layouts import write_finnaffect, write_meld
from helpers import ROOT, RunOutput, assert_results_match_predictions, read_doc_commands
from word_list_files import write_presets

from affectnet.cli import main

pytestmark = pytest.mark.slow

FINNAFFECT, MELD = read_doc_commands("docs/tutorials/finnaffect.md"), read_doc_commands("docs/tutorials/meld.md")
TINY_MODEL_BY_NAME = {
    "TurkuNLP/finnish-modernbert-large": "modernbert-masked",
    "fergusq/finbert-finnsentiment": "sentiment",
    "amiriparian/ExHuBERT": "exhubert",
    "facebook/wav2vec2-xls-r-2b": "xls-r",
    "facebook/w2v-bert-2.0": "w2v-bert",
    "ehcalabres/wav2vec2-lg-xlsr-en-speech-emotion-recognition": "wav2vec2-emotion",
    "google-bert/bert-base-uncased": "bert",
    "google-bert/bert-large-uncased": "bert",
    "FacebookAI/roberta-base": "bert",
    "FacebookAI/xlm-roberta-base": "xlm-roberta",
    "FacebookAI/xlm-roberta-large": "xlm-roberta",
    "microsoft/deberta-v3-large": "deberta",
    "openai/whisper-base": "whisper",
}


@pytest.fixture
def run_config(tiny, tmp_path):
    def run_with_tiny_models(name, step_overrides, arguments):
        """Run a command on a copy of a config. ``step_overrides`` has ``init_args`` by step class."""
        shutil.copytree(ROOT / "configs/protocols", tmp_path / "configs/protocols", dirs_exist_ok=True)
        config = yaml.safe_load((ROOT / "configs" / name).read_text())
        for feature in config["data"]["features"].values():
            init_args = feature.get("init_args", {})
            if init_args.get("model") in TINY_MODEL_BY_NAME:
                init_args["model"] = tiny(TINY_MODEL_BY_NAME[init_args["model"]])
        for step in config["data"]["derive"].values():
            step["init_args"] = step.get("init_args", {}) | step_overrides.get(step["class_path"], {})
        (path := tmp_path / "configs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(config, sort_keys=False))
        main([*arguments, "--trainer.max_epochs=1", "--report=false", "--out", arguments[0]])

    return run_with_tiny_models


def prepare_corpus(commands, directory):
    main([str(directory) if argument.startswith("/path/to/") else argument for argument in commands["prepare"]])


@pytest.fixture
def finnaffect(tmp_path, monkeypatch):
    monkeypatch.delenv("FINNAFFECT", raising=False)
    prepare_corpus(FINNAFFECT, write_finnaffect(tmp_path / "corpus"))
    write_presets(tmp_path / "data/finnaffect/lexicons")


def test_finnaffect_study_writes_the_papers_tables(finnaffect, run_config, trankit_models, chat):
    steps = {"Rewrite": {"endpoint": chat.url}, "Trankit": trankit_models}
    run_config("finnaffect/study.yaml", steps, FINNAFFECT["ablate"])
    run = RunOutput("ablate")
    # The seven subsets without text are the same under both transcripts.
    assert run.results.groupby("target")["features"].nunique().tolist() == [2 * 127 - 7] * 2
    assert len(run.read_statistics("shapley")) == 7 * 2 * 2
    assert set(run.read_statistics("summary")["group"].dropna()) == {"text", "audio"}
    assert run.read_statistics("raters")["rater"].nunique() == 10
    assert "variant standardised" in set(run.read_statistics("differences")["family"])

    chat.pop_request_texts()
    run_config("finnaffect/study.yaml", steps, FINNAFFECT["explain"])
    assert not chat.pop_request_texts()
    assert {"SELF_joy", "tree_depth", "positive"} <= set(pd.read_csv("explain/linear/coefficients.csv")["column"])


def test_small_finnaffect_study_trains_single_features_and_groups(finnaffect, run_config, spacy_model):
    arguments = [
        "ablate",
        "--config=configs/finnaffect/study_small.yaml",
        "--data.features.words.init_args.layer=1",
        "--study.subsets=singles",
    ]
    run_config("finnaffect/study_small.yaml", {"Spacy": {"model": spacy_model}}, arguments)
    assert_results_match_predictions(run := RunOutput("ablate"))
    assert run.results["features"].nunique() == 5 + 2


@pytest.mark.parametrize(
    ("name", "arguments", "encoders"),
    [("study", MELD["layers"], 15), ("study_small", ["layers", "--config=configs/meld/study_small.yaml"], 5)],
)
def test_meld_study_scores_every_layer(run_config, tiny, tmp_path, name, arguments, encoders):
    prepare_corpus(MELD, write_meld(tmp_path / "corpus"))
    steps = {"Whisper": {"model": "openai/whisper-tiny"}, "Demucs": {"model": tiny("demucs")}}
    run_config(f"meld/{name}.yaml", steps, arguments)
    assert_results_match_predictions(run := RunOutput("layers"))
    assert len(run.results.groupby(["features", "layer"])) == 3 * encoders
    assert run.predictions["id"].nunique() == 7 + 4
    assert set(run.provenance["word_error_rates"]) == {"asr", "asr_denoised"}
    assert {"variant denoised", "variant manual"} <= set(run.read_statistics("differences")["family"])
