"""Tests of the FinnAffect recipe."""

import pandas as pd
from corpus_layouts import write_finnaffect
from helpers import make_rows
from prepare_helpers import read_output, run_prepare

from affectnet.cli import main


def test_public_tables_reproduce_published_split(corpora):
    run_prepare("finnaffect", corpora / "finnaffect/source")
    manifest, expected = (
        pd.read_csv(path, dtype={"id": str, "speaker": str}).set_index("id")
        for path in ("out.csv", corpora / "finnaffect/manifest.csv")
    )
    pd.testing.assert_frame_equal(manifest, expected.drop(columns="annotator"), check_like=True, atol=1e-6)


def test_full_corpus_gives_rated_rows_with_audio_and_text(tmp_path):
    main(["prepare", "finnaffect", str(write_finnaffect(tmp_path / "corpus")), "--out", "data/manifest.csv"])
    manifest = read_output("data/manifest.csv")
    assert manifest["split"].value_counts().to_dict() == {"train": 28, "unused": 9, "test": 3}
    assert manifest["text"].tolist() == make_rows(44)["text"][:40].tolist()
    assert manifest["audio"]["7"] == "../corpus/wavs/7.wav"


def test_row_with_only_one_target_is_retained(tmp_path):
    path = write_finnaffect(tmp_path / "in") / "annotations_and_metadata/arousal_normalized.csv"
    pd.read_csv(path, index_col=0).drop(index=7).to_csv(path)
    manifest = run_prepare("finnaffect")
    assert len(manifest) == 40
    assert manifest.index[manifest["arousal"] == ""].tolist() == ["7"]
