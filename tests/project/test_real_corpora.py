"""The shipped configs on the real corpora. benchmarks/accuracy.py runs them at full size."""

import pandas as pd
import pytest
from helpers import ROOT, RunOutput, assert_results_match_predictions, select_rows

from affectnet.cli import main

pytestmark = pytest.mark.slow


def run_fit(*options):
    main(["fit", *map(str, options), "--out", "run", "--report", "false"])
    run = RunOutput("run")
    assert_results_match_predictions(run)
    return run


def test_finnaffect_matches_published_ccc(corpora, monkeypatch):
    monkeypatch.setenv("FINNAFFECT", str(corpora / "finnaffect"))
    configs = ROOT / "configs"
    run = run_fit(
        "--config", configs / "finnaffect/sentiment_arousal.yaml", "--config", configs / "protocols/finnaffect.yaml"
    )
    folds = select_rows(run.results, split="test", metric="ccc").query("fold != 'all'")["value"]
    assert len(folds) == 5
    assert folds.mean() == pytest.approx(0.395, abs=0.03)


def test_emodb_config_reaches_expected_uar(corpora):
    main(["prepare", "emodb", str(corpora / "emodb"), "--out", "data/emodb.csv"])
    tiny = ["--data.features.whisper.init_args.model", "openai/whisper-tiny", "--data.seeds", 1]
    run = run_fit("--config", ROOT / "configs/emodb.yaml", "--data.manifest", "data/emodb.csv", *tiny)
    assert len(select_rows(run.predictions, split="test", fold="all")) == 535
    assert "speaker_independent" in run.provenance["note_codes"]
    assert run.get_score("uar") > 0.8


def test_meld_has_published_split_sizes_and_config_runs(corpora):
    main(["prepare", "meld", str(corpora / "meld"), "--out", "meld.csv"])
    rows = pd.read_csv("meld.csv", keep_default_na=False)
    assert rows["split"].value_counts().to_dict() == {"train": 9989, "test": 2610, "dev": 1109}
    assert rows["id"].is_unique
    rows[::15].to_csv("some.csv", index=False)
    small = ["--data.features.roberta.init_args.model", "sentence-transformers/all-MiniLM-L6-v2"]
    assert (
        run_fit("--config", ROOT / "configs/meld/roberta.yaml", "--data.manifest", "some.csv", *small).get_score("wf1")
        > 0.35
    )
