"""Lexicon, Morphosyntax and Conllu, compared with independent reference implementations."""

import csv
import re
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
from helpers import assign_split, make_component
from word_list_files import write_presets

from affectnet.features import Lexicon

LINGNORM_KEYS = (
    "Case Clitic Connegative Derivation PronType InfForm NumType Number PartForm Reflex Voice VerbForm Tense Polarity "
    "Degree Mood Person upos xpos"
)
FEIL_EMOTIONS = ["anger", "anticipation", "disgust", "fear", "joy", "sadness", "trust"]
# The indices of the CoNLL-U fields.
LEMMA, UPOS, XPOS, FEATS, HEAD = 2, 3, 4, 5, 6


def read_treebank(path):
    """Return each sentence's text and the fields of its words, by sentence id."""
    sentences = {}
    for block in path.read_text("utf-8").strip().split("\n\n"):
        lines = block.split("\n")
        comments = dict(line[2:].split(" = ", 1) for line in lines if line[0] == "#" and " = " in line)
        words = [line.split("\t") for line in lines if line.split("\t")[0].isdigit()]
        sentences[comments["sent_id"]] = comments["text"], words
    return sentences


def compute_reference_morphosyntax(words):
    def compute_depth(word):
        return 1 if word[HEAD] == "0" else 1 + compute_depth(words[int(word[HEAD]) - 1])

    pairs = [pair for word in words for pair in [*word[FEATS].split("|"), f"upos={word[UPOS]}", f"xpos={word[XPOS]}"]]
    counts = Counter(pair for pair in pairs if pair.split("=")[0] in LINGNORM_KEYS.split())
    return {name: count / len(words) for name, count in counts.items()} | {"tree_depth": max(map(compute_depth, words))}


def compute_reference_lexicon(path, prefix, word_column, sentences):
    scores = defaultdict(list)
    for row in csv.DictReader(path.read_text("utf-8").splitlines(), delimiter="," if prefix == "list" else "\t"):
        word = row[word_column].strip().lower()
        if emotion := row.pop("emotion", None):
            row |= {name: str(int(name == emotion)) for name in FEIL_EMOTIONS}
        score_names = row.keys() - {"word", word_column, "Sum of labels"}
        scores[word].append({name: float(row[name] or "nan") for name in score_names})
    rows = []
    for _, words in sentences.values():
        lemmas = [word[LEMMA].lower() for word in words]
        matches = [pd.DataFrame(scores[lemma]).mean() for lemma in lemmas if lemma in scores]
        rows.append(dict(pd.DataFrame(matches).mean()) | {"coverage": len(matches)})
    return pd.DataFrame(rows).fillna(0).add_prefix(f"{prefix}_")


def write_parses(project, tags):
    """Give each row a one-word parse with its tag, and make Morphosyntax the only feature."""
    sentences = (
        f"# sent_id = {row_id}\n1\t{text}\t_\t{tag}\t_\t_\t0\troot\t_\t_\n\n"
        for row_id, text, tag in zip(project.rows["id"], project.rows["text"], tags, strict=True)
    )
    (project.directory / "parses.conllu").write_text("".join(sentences))
    project.data["derive"] = {"parse": make_component("Conllu", path="parses.conllu")}
    project.data["features"] = {"tags": make_component("Morphosyntax")}


@pytest.mark.slow
def test_features_match_reference_on_finnish_treebank(project, corpora, capsys):
    directory = corpora / "finnish"
    treebank_path = directory / "fi_tdt-ud-test.conllu"
    sentences = read_treebank(treebank_path)
    project.rows = pd.DataFrame({"id": list(sentences), "text": [text for text, _ in sentences.values()]})
    presets = {name: str(directory / f"{name}.tsv") for name in ("SELF", "FEIL")}
    lexicon = make_component("Lexicon", input="parse", presets=presets, path=str(directory / "nouns420_means.csv"))
    project.data |= {"targets": [], "derive": {"parse": make_component("Conllu", path=str(treebank_path))}}
    project.data["features"] = {"lexicon": lexicon, "lingnorm": make_component("Morphosyntax")}
    output_directory = project.export()

    lexicon_tables = [
        compute_reference_lexicon(directory / "SELF.tsv", "SELF", "word", sentences),
        compute_reference_lexicon(directory / "FEIL.tsv", "FEIL", "finnish-fi", sentences),
        compute_reference_lexicon(directory / "nouns420_means.csv", "list", "word", sentences),
    ]
    expected_tables = {
        "lingnorm": pd.DataFrame(compute_reference_morphosyntax(words) for _, words in sentences.values()).fillna(0),
        "lexicon": pd.concat(lexicon_tables, axis=1),
    }
    assert len(sentences) == 1555
    assert "\n1-2\t" in treebank_path.read_text("utf-8")  # The treebank has multiword tokens.
    for name, expected in expected_tables.items():
        actual = pd.read_parquet(output_directory / f"features/{name}.parquet").drop(columns="id")
        pd.testing.assert_frame_equal(actual, expected.astype(float), check_like=True)
    coverage = expected_tables["lexicon"]["SELF_coverage"].sum() / sum(len(words) for _, words in sentences.values())
    assert f"SELF {coverage:.1%}" in capsys.readouterr().err


def test_preset_columns_match_finnaffect(corpora, tmp_path):
    published = pd.read_parquet(corpora / "finnaffect/lexicon_cf.parquet").drop(columns="id")
    assert Lexicon(presets=write_presets(tmp_path)).select_columns(set()) == list(published)


def test_presets_read_published_layouts(tmp_path):
    measures = Lexicon(presets=write_presets(tmp_path)).compute_measures("Good, BAD day... good?")
    expected = {"SELF_joy": 2 / 3, "SELF_coverage": 3, "FEIL_joy": 1 / 3, "FEIL_emotion-intensity-score": 1.7 / 3}
    expected |= {"210_Finnish Valence SD": 3, "420_Valence_All_SD": 0.2, "420_Arousal_All_M": 0.5, "420_coverage": 1}
    assert {name: measures[name] for name in expected} == pytest.approx(expected)


def test_lexicon_is_independent_of_file_format():
    table = pd.DataFrame({"Word": ["Good", "bad", "null", "good"], "valence": [1.5, -1, 0.25, 2.5], "note": "x"})
    table.to_csv("comma.csv", index=False)
    table.to_csv("semicolon.csv", sep=";", decimal=",", encoding="utf-8-sig")
    table.to_excel("workbook.xlsx", startrow=2)
    expected = {"tokens": 3, "list_valence": 1.125, "list_coverage": 2}
    for file_name in ("comma.csv", "semicolon.csv", "workbook.xlsx"):
        assert Lexicon(file_name).compute_measures("good null day") == expected


@pytest.mark.parametrize(
    ("content", "expected_parts"),
    [
        ("word,valence\ngood,1\nbad,-1\nday,O.5\n", ["words.csv, row 4", "'O.5'"]),
        ("word,valence\n,1\n,-1\n", ["words.csv", "'word'"]),
    ],
)
def test_invalid_lexicon_is_reported(project, capsys, content, expected_parts):
    (project.directory / "words.csv").write_text(content)
    project.data["features"] = {"lexicon": make_component("Lexicon", path="words.csv")}
    message = project.get_error(capsys)
    assert all(part in message for part in expected_parts)


def test_edited_lexicon_is_recomputed(project):
    project.data["features"] = {"lexicon": make_component("Lexicon", path="words.csv")}
    for score in (1, 2):
        (project.directory / "words.csv").write_text(f"word,valence\ngood,{score}\n")
        table = pd.read_parquet(project.export(f"out{score}") / "features/lexicon.parquet")
        np.testing.assert_array_equal(table["list_valence"], score * project.rows["text"].str.contains("good"))


@pytest.mark.slow
def test_training_rows_determine_morphosyntax_columns(project):
    project.rows = assign_split(project.rows)
    training_tags = np.where(project.rows["a"] > 0, "ADJ", "NOUN")
    write_parses(project, np.where(project.rows["split"] == "train", training_tags, "X"))
    columns = list(pd.read_parquet(project.export() / "features/tags.parquet"))
    assert columns == ["id", "upos=ADJ", "upos=NOUN", "tree_depth"]
    checkpoint = project.fit().checkpoint

    project.rows["split"] = "test"
    write_parses(project, np.where(project.rows["a"] > 0, "ADJ", "VERB"))
    assert project.run("test", "other", "--ckpt_path", checkpoint).get_score("pearson") > 0.5


def test_parse_with_mismatched_text_is_reported(project, capsys):
    write_parses(project, ["X"] * 121)
    project.rows.loc[2, "text"] = ""
    assert pd.read_parquet(project.export() / "features/tags.parquet")["upos=X"].all()
    project.rows.loc[3, "text"] = "something else"
    project.rows.loc[4, ["id", "text"]] = "new", "never parsed"
    message = project.get_error(capsys)
    assert re.findall(r"row (\d+): id '(\w+)'", message) == [("5", "u003"), ("6", "new")]
