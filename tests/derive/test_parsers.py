"""The Spacy, Trankit and Conllu steps."""

import pandas as pd
import pytest
import spacy
from helpers import apply_step, make_component

from affectnet.derive import Spacy, Trankit
from affectnet.errors import InputError
from affectnet.io.parses import get_words, parse_conllu


def count_roots(words):
    return [word["head"] for word in words].count(0)


@pytest.mark.slow
def test_spacy_returns_one_conllu_tree_per_utterance(spacy_model):
    texts = [" good   days\nend.", " ", "good days end. good days end."]
    parse, empty_parse, two_sentence_parse = apply_step(Spacy(spacy_model), texts)
    assert [line.split("\t") for line in parse.strip().split("\n")] == [
        ["1", "good", "good", "ADJ", "_", "Degree=Pos", "2", "amod", "_", "_"],
        ["2", "days", "day", "NOUN", "_", "Case=Nom|Number=Plur", "3", "nsubj", "_", "_"],
        ["3", "end", "end", "VERB", "_", "Tense=Pres", "0", "root", "_", "_"],
        ["4", ".", ".", "PUNCT", "_", "_", "3", "punct", "_", "_"],
    ]
    assert empty_parse == ""
    assert count_roots(parse_conllu(two_sentence_parse)[0]) == 1


@pytest.mark.slow
@pytest.mark.skipif(not spacy.util.is_package("en_core_web_sm"), reason="en_core_web_sm is not installed")
def test_spacy_matches_published_pipeline_on_meld(corpora):
    texts = [" ".join(text.split()) for text in pd.read_csv(corpora / "meld/dev_sent_emo.csv")["Utterance"]]
    pipeline = spacy.load("en_core_web_sm")
    compared_count = 0
    for text, parse in zip(texts, apply_step(Spacy("en_core_web_sm"), texts), strict=True):
        (words,) = parse_conllu(parse)
        reference = pipeline(text)
        assert [(word["form"], word["xpos"]) for word in words] == [(token.text, token.tag_) for token in reference]
        assert count_roots(words) == 1
        if len(list(reference.sents)) > 1:  # The step builds a single tree, so its parse differs by design.
            continue
        compared_count += 1
        for word, token in zip(words, reference, strict=True):
            head = 0 if token.dep_ == "ROOT" else token.head.i + 1
            expected = token.lemma_, token.pos_, token.morph.to_dict(), head, token.dep_.lower()
            assert (word["lemma"], word["upos"], word["feats"] or {}, word["head"], word["deprel"]) == expected, text
    assert compared_count > len(texts) / 2


@pytest.mark.slow
def test_exported_parses_round_trip_through_conllu_step(project, spacy_model):
    project.rows.loc[[0, 7], "text"] = ""
    project.data["derive"] = {"parse": make_component("Spacy", model=spacy_model)}
    project.data["features"] = {"tags": make_component("Morphosyntax")}
    spacy_directory = project.export("spacy")
    project.data["derive"] = {"parse": make_component("Conllu", path=str(spacy_directory / "parse.conllu"))}
    conllu_directory = project.export("conllu")
    expected = pd.read_parquet(spacy_directory / "features/tags.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(conllu_directory / "features/tags.parquet"), expected)
    assert (expected["tree_depth"] == 0).sum() == 2


def test_missing_spacy_pipeline_error_has_download_command(project, capsys):
    project.data |= {"derive": {"parse": make_component("Spacy", model="xx_absent")}, "features": {}}
    assert "spacy download xx_absent" in project.get_error(capsys, command="extract")


def test_missing_trankit_environment_error_has_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv("AFFECTNET_TRANKIT", str(tmp_path / "missing"))
    with pytest.raises(InputError, match="affectnet install-trankit"):
        apply_step(Trankit("finnish"), ["hei"])


@pytest.mark.slow
def test_trankit_expands_multiword_tokens(trankit_models):
    texts = ["good ettei day", "", "very bad day " * 10]
    parse, empty_parse, long_parse = apply_step(Trankit("Finnish", **trankit_models), texts)
    (sentence,) = parse_conllu(parse)
    assert (sentence[1]["id"], sentence[1]["form"]) == ((2, "-", 3), "ettei")
    words = get_words(sentence)
    assert [word["lemma"] for word in words] == ["good", "että", "ei", "day"]
    assert {word["upos"] for word in words} <= {"NOUN", "VERB", "_"}
    assert count_roots(words) == 1
    assert empty_parse == ""
    assert len(get_words(parse_conllu(long_parse)[0])) == 30


@pytest.mark.slow
def test_trankit_worker_failure_is_reported_with_log(trankit_models, tmp_path):
    (tmp_path / "klingon.zip").symlink_to(f"{trankit_models['model']}/finnish.zip")
    with pytest.raises(InputError, match=r"(?s)language 'klingon'.*Error"):
        apply_step(Trankit("klingon", str(tmp_path), trankit_models["encoder"]), ["nuqneH"])
