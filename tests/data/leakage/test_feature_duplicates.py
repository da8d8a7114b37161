"""Equal feature rows are duplicates under any speaker, unless they are equal by chance."""

import zlib

import numpy as np
import pandas as pd
import pytest
from helpers import assign_split, make_component, make_rows
from split_assertions import assert_same_partition, create_splitter, get_note, parse_integers

from affectnet import AffectData
from affectnet.data.leakage.feature_duplicates import find_representatives
from affectnet.errors import DataError
from affectnet.features import Columns, FeatureTable
from affectnet.runs.notes import NoteCode

FEATURE_COLUMNS = [f"x{index}" for index in range(12)]


def make_feature_rows(values):
    return make_rows(len(values)).join(pd.DataFrame(values, columns=FEATURE_COLUMNS))


def sample_values(row_count=121):
    return np.random.default_rng(1).normal(size=(row_count, len(FEATURE_COLUMNS))).round(3)


def make_data(rows, features=None, **settings):
    return AffectData(rows, ["valence"], features or {"x": Columns(FEATURE_COLUMNS)}, **settings)


def find_groups(rows, features=None):
    return sorted(create_splitter(make_data(rows, features)).duplicates.feature_duplicates.find_groups())


def embed_texts(texts):
    return np.array(
        [np.random.default_rng(zlib.crc32(text.encode())).normal(size=len(FEATURE_COLUMNS)) for text in texts]
    )


@pytest.mark.slow
def test_random_ratings_of_copies_under_other_speakers_cannot_be_learned(project):
    rng = np.random.default_rng(0)
    originals = pd.DataFrame(rng.normal(size=(60, 30))).add_prefix("x").assign(valence=rng.normal(size=60))
    project.rows = pd.concat([originals.assign(speaker=originals.index // 6 * 3 + index) for index in range(3)])
    project.data["features"] = {"x": make_component("Columns", names=list(originals)[:30])}
    run = project.fit("run", "--trainer.max_epochs", 10)
    test_predictions = run.predictions.query("split == 'test' and fold != 'all'")
    assert (test_predictions.groupby(test_predictions["id"].astype(int) % 60)["fold"].nunique() == 1).all()
    assert run.get_score("ccc") < 0.25


@pytest.mark.parametrize("kind", ["columns", "table beside other columns", "narrow features"])
def test_copy_shares_a_fold_and_is_rejected_across_a_manifest_split(kind):
    rows = make_feature_rows(sample_values())
    rows.loc[7, FEATURE_COLUMNS] = rows.loc[0, FEATURE_COLUMNS]
    rows[["id", *FEATURE_COLUMNS]].to_csv("table.csv", index=False)
    features = {
        "columns": {"x": Columns([*FEATURE_COLUMNS, "valence"])},
        "table beside other columns": {"x": FeatureTable("table.csv"), "other": Columns(["a", "b"])},
        "narrow features": {"first": Columns(FEATURE_COLUMNS[:2]), "second": Columns(FEATURE_COLUMNS[2:3])},
    }[kind]
    assert_same_partition(make_data(rows, features).validate_corpus().splits, 0, 7)
    with pytest.raises(DataError) as error:
        make_data(assign_split(rows), features).validate_corpus()
    assert ["'u007'" in issue.message for issue in error.value.problems] == [True]
    splits = make_data(assign_split(rows), features, allow_shared_audio=True).validate_corpus().splits
    assert parse_integers(get_note(splits, NoteCode.SHARED_AUDIO)) == [1]
    assert splits.speaker_note.code == NoteCode.SPEAKER_OVERLAP


def test_rows_sampled_with_replacement_are_all_grouped():
    indices = np.random.default_rng(0).integers(121, size=121)
    expected = sorted(rows.tolist() for rows in pd.Series(indices).groupby(indices).indices.values() if len(rows) > 1)
    assert find_groups(make_feature_rows(sample_values()[indices])) == expected


def test_copied_corpus_with_short_texts_is_grouped():
    rows = make_feature_rows(np.tile(sample_values(60), (2, 1))).assign(
        text=[f"word{index % 60}" for index in range(120)]
    )
    assert find_groups(rows) == [[index, index + 60] for index in range(60)]


@pytest.mark.parametrize("kind", ["zero", "missing", "mean", "median", "standardized failure"])
def test_placeholder_rows_neither_match_nor_mask_duplicates(kind):
    values = sample_values()
    values[30] = values[20]
    fill_values = {"zero": 0, "missing": np.nan, "mean": values[6:].mean(0), "median": np.median(values[6:], 0)}
    values[:6] = fill_values.get(kind, values.min(0) - 0.5)
    assert find_groups(make_feature_rows(values)) == [[20, 30]]


@pytest.mark.parametrize("kind", ["counts", "sparse ratios", "speaker", "script", "short texts", "common phrases"])
def test_rows_that_are_equal_by_chance_are_not_duplicates(kind):
    rng, rows = np.random.default_rng(0), make_rows(242)
    unique_texts = [f"this is the sentence number {index}" for index in range(242)]
    if kind == "counts":
        values = np.repeat(rng.integers(1, 6, (242, 3)), 4, axis=1)
    elif kind == "sparse ratios":
        values = rng.poisson(0.2, (242, 12)) / rng.integers(2, 5, (242, 1))
    elif kind == "speaker":
        values = embed_texts(rows["speaker"])
    else:
        texts = {
            "script": [unique_texts[index // 11] for index in range(242)],
            "short texts": ["Yeah.", "Yeah.", "Oh no!", "Oh no!", *unique_texts[4:]],
            "common phrases": [*np.repeat(unique_texts[:5], [10, 4, 2, 2, 2]), *unique_texts[20:]],
        }[kind]
        rows, values = rows.assign(text=texts), embed_texts(texts)
    rows = rows.join(pd.DataFrame(values, columns=FEATURE_COLUMNS))
    assert rows[FEATURE_COLUMNS].duplicated().any()
    assert find_groups(rows) == []


@pytest.mark.slow
def test_checkpoint_recognizes_feature_rows_under_other_ids_and_speakers(project, capsys):
    values = sample_values(141)
    project.rows = make_feature_rows(values[:121])
    project.data["features"] = {"x": make_component("Columns", names=FEATURE_COLUMNS)}
    checkpoint = project.fit("run", "--trainer.max_epochs", 1).checkpoint
    values[124] = values[50]
    project.rows = make_feature_rows(values[121:]).assign(split="test", speaker="new").drop(columns="id")
    message = project.get_error(capsys, "--ckpt_path", checkpoint, command="test")
    assert message.startswith("1 ")
    assert "row 5: id '4'" in message


def test_finnaffect_and_meld_have_no_duplicate_features(corpora):
    paths = sorted((corpora / "finnaffect").glob("*_cf.parquet"))
    features = {path.stem: FeatureTable(str(path)) for path in paths}
    assert len(features) == 3
    assert find_groups(corpora / "finnaffect/manifest.csv", features) == []
    meld = pd.read_csv(corpora / "meld/test_sent_emo.csv")
    rows = make_feature_rows(embed_texts(meld["Utterance"])).assign(text=meld["Utterance"], speaker=meld["Speaker"])
    assert find_groups(rows) == find_groups(rows.drop(columns="text")) == []


def make_script_rows(speaker_count, sentence_count, sentences_per_speaker):
    """Return rows whose FEATURE_COLUMNS embed the sentence, and whose columns v0 to v7 differ in every row."""
    rng = np.random.default_rng(0)
    sentences = np.concatenate([rng.permutation(sentence_count)[:sentences_per_speaker] for _ in range(speaker_count)])
    texts = [f"this is the sentence number {index}" for index in sentences]
    rows = make_feature_rows(embed_texts(texts)).assign(text=texts)
    rows["speaker"] = [f"s{index // sentences_per_speaker}" for index in range(len(rows))]
    return rows.join(pd.DataFrame(rng.normal(size=(len(rows), 8))).add_prefix("v"))


@pytest.mark.parametrize("design", [(6, 14, 14), (12, 40, 15), (30, 100, 10), (20, 10, 6)])
@pytest.mark.parametrize("has_text", [True, False])
@pytest.mark.parametrize("has_voice", [True, False])
def test_sentence_embeddings_of_a_scripted_corpus_are_not_duplicates(design, has_text, has_voice):
    rows = make_script_rows(*design).drop(columns=[] if has_text else "text")
    features = {"words": Columns(FEATURE_COLUMNS)} | (
        {"voice": Columns(list(rows.filter(regex=r"v\d")))} if has_voice else {}
    )
    assert find_groups(rows, features) == []


def test_copied_utterance_in_a_scripted_corpus_is_found_by_its_voice():
    rows = make_script_rows(6, 14, 14)
    copied_columns = rows.columns.difference(["id", "speaker"])
    rows.loc[50, copied_columns] = rows.loc[3, copied_columns]
    features = {"words": Columns(FEATURE_COLUMNS), "voice": Columns(list(rows.filter(regex=r"v\d")))}
    assert set(map(tuple, find_groups(rows, features))) == {(3, 50)}


def test_rows_that_every_speaker_repeats_with_their_ratings_are_duplicates():
    originals = make_feature_rows(sample_values(40)).drop(columns="id")
    rows = pd.concat([originals.assign(speaker=f"s{index}") for index in range(10)], ignore_index=True)
    assert find_groups(rows) == [list(range(index, 400, 40)) for index in range(40)]


def test_copies_with_short_texts_and_equal_ratings_are_duplicates():
    originals = make_feature_rows(sample_values()).drop(columns="id").assign(text=lambda rows: rows.index.astype(str))
    rows = pd.concat([originals, originals[:20].assign(speaker="new")], ignore_index=True)
    assert find_groups(rows) == [[index, index + 121] for index in range(20)]


@pytest.mark.parametrize("kind", ["two decimals", "float16", "noise"])
@pytest.mark.parametrize("copy_count", [1, 60])
def test_copies_that_differ_by_rounding_are_duplicates(kind, copy_count):
    values = sample_values()
    copies = {
        "two decimals": values.round(2),
        "float16": values.astype(np.float16),
        "noise": values + np.random.default_rng(2).normal(0, 0.005, values.shape),
    }[kind][:copy_count]
    rows = make_feature_rows(np.r_[values, copies])
    assert find_groups(rows) == [[index, index + 121] for index in range(copy_count)]


@pytest.mark.parametrize("kind", ["low rank", "dense", "heavy tails", "outliers"])
def test_rows_that_are_close_by_chance_are_not_duplicates(kind):
    rng = np.random.default_rng(0)
    values = {
        "low rank": rng.normal(size=(600, 2)) @ rng.normal(size=(2, 12)),
        "heavy tails": np.exp(4 * rng.normal(size=(600, 12))),
        "dense": rng.uniform(size=(2000, 1)) @ rng.normal(size=(1, 12)),
        "outliers": np.r_[rng.normal(size=(597, 12)), [[1e6] * 12, [2e6] * 12, [3e6] * 12]],
    }[kind]
    assert (find_representatives(pd.DataFrame(values)) == np.arange(len(values))).all()


def test_small_sample_of_count_features_has_no_near_duplicates(corpora):
    table = pd.read_parquet(corpora / "finnaffect/lingnorm_cf.parquet").select_dtypes("number").drop_duplicates()
    assert find_representatives(table.sample(100, random_state=0)).tolist() == list(range(100))
