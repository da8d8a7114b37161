"""The values of the Context feature, and its isolation between splits, corpora and labels."""

import re

import numpy as np
import pandas as pd
import pytest
from custom_components import Loudness
from dialogue_rows import (
    assert_close,
    compute_column_context,
    compute_reference_context,
    make_dialogue_data,
    make_dialogues,
    read_feature,
)
from helpers import RAW_AUDIO, assert_results_match_predictions, make_component
from hypothesis import given
from hypothesis import strategies as st

from affectnet.cli import main
from affectnet.data.augmentation import Augmentation
from affectnet.errors import InputError
from affectnet.features import Columns, Context, TextEncoder
from affectnet.io.dialogues import UNKNOWN_SPEAKER, DialogueTurns


def get_note_messages(data):
    return [str(note) for note in data.validated_corpus.notes]


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 6), st.booleans())
def test_context_matches_reference(seed, row_count, speaker_count, future):
    rng, half_lives = np.random.default_rng(seed), [0.3, 2, 50]
    vectors = np.where(rng.random((row_count, 2)) < 0.2, np.nan, rng.normal(5, 1, (row_count, 2)))
    turns = DialogueTurns(
        rng.integers(2, size=row_count), rng.permutation(row_count), rng.integers(-1, speaker_count, size=row_count)
    )
    speakers = [None if speaker == UNKNOWN_SPEAKER else speaker for speaker in turns.speakers]
    expected = compute_reference_context(vectors, turns.dialogues, turns.turn_ranks, speakers, half_lives, future)
    assert_close(Context("source", half_lives, future).aggregate_turns(vectors, turns), expected)


@pytest.mark.parametrize("order", ["turn", "start", "rows", "turn and start"])
def test_turns_are_ordered_by_turn_then_start_then_row(order):
    rows = make_dialogues(5, 1, 12).sample(frac=1, random_state=0)
    # Squared turn numbers have gaps, and sort differently as strings.
    rows["turn"] = range(len(rows)) if order == "rows" else rows["turn"] ** 2
    manifest = {
        "turn": rows.assign(start=-rows["turn"]),
        "start": rows.assign(start=rows["turn"] / 7).drop(columns="turn"),
        "rows": rows.drop(columns="turn"),
        "turn and start": rows.assign(start=rows["turn"], turn=rows["turn"] // 30),
    }[order]
    data = make_dialogue_data(manifest.rename(columns={"dialogue": "talk"}), columns={"dialogue": "talk"})
    assert_close(read_feature(data), compute_column_context(rows))


@pytest.mark.parametrize(
    ("column", "partitions"),
    [("split", ["train", "dev", "test"]), ("split", ["train", "test1", "test2"]), ("fold", [1, 2, 3])],
)
def test_context_stays_within_predefined_partitions(column, partitions):
    rows = make_dialogues(5, 1, 9)
    rows[column] = np.resize(partitions, len(rows))
    data = make_dialogue_data(rows)
    assert_close(read_feature(data), compute_column_context(rows, ["dialogue", column]))
    assert any(message.startswith("5 dialogue") and "several" in message for message in get_note_messages(data))


def test_context_stays_within_corpus_and_is_empty_without_dialogue():
    rows = make_dialogues(5, 1)
    partial_rows = rows.assign(a=-rows["a"], dialogue=rows["dialogue"].where(rows["turn"] != 3))
    data = make_dialogue_data({"full": rows, "partial": partial_rows, "none": rows.drop(columns=["dialogue", "turn"])})
    equivalent_corpora = [
        rows,
        partial_rows.assign(dialogue=partial_rows["dialogue"].astype(object).fillna(partial_rows["id"])),
        rows.assign(dialogue=rows["id"]),
    ]
    assert_close(read_feature(data), np.concatenate([compute_column_context(corpus) for corpus in equivalent_corpora]))
    assert any(message.startswith("partial: 5 rows") and "dialogue" in message for message in get_note_messages(data))


def test_unlabelled_turns_are_context_but_not_training_rows():
    rows = make_dialogues(5, 1, 12)
    rows.loc[::7, "emotion"] = None
    rows = rows.assign(first=rows["emotion"], second=rows["emotion"].replace("sadness", "joy"))
    raters = {"emotion": ["first", "second"]}
    data = make_dialogue_data(rows, {"emotion": ["joy", "anger"]}, other_labels="drop", raters=raters, soft_labels=True)
    assert_close(read_feature(data), compute_column_context(rows))
    training_rows = np.unique(np.concatenate(data.feature_store.get_row_indices("emotion", "train", soft=True)))
    assert training_rows.tolist() == np.flatnonzero(rows["emotion"].isin(["joy", "anger"])).tolist()


@pytest.mark.parametrize("on_the_fly", [False, True])
def test_context_of_encoder_averages_upper_layers(tiny, on_the_fly):
    rows = make_dialogues(5, 1, 4)
    features = {"words": TextEncoder(tiny("bert")), "before": Context("words")}
    data = make_dialogue_data(rows, features=features, on_the_fly=on_the_fly)
    depth = data.extract_features().source.shapes[0].depth
    upper_mean = np.mean(np.split(read_feature(data, "words"), depth, axis=1)[depth // 2 :], axis=0)
    assert depth > 2
    expected = compute_reference_context(upper_mean, rows["dialogue"], rows["turn"], rows["speaker"])
    assert_close(read_feature(data), expected)


def test_augmented_copy_uses_copies_of_previous_turns(project):
    project.rows = rows = make_dialogues(5, 1, 4)
    project.add_audio()
    features = {"loud": Loudness(), "before": Context("loud")}
    data = make_dialogue_data(rows, features=features, augment=Augmentation(gain=[-6, 6], copies=2), **RAW_AUDIO)
    source, row_count = data.extract_features().source, len(rows)
    matrix, width = source.read_rows(np.arange(3 * row_count)).numpy(), source.shapes[0].width
    for values in (matrix[:row_count], matrix[row_count::2], matrix[row_count + 1 :: 2]):
        expected = compute_reference_context(values[:, :width], rows["dialogue"], rows["turn"], rows["speaker"])
        assert_close(values[:, width:], expected)


def test_training_fingerprint_covers_only_training_turn_order():
    rows = make_dialogues(5, 1)
    rows["split"] = np.where(rows["session"] > 0, "train", "test")

    def compute_fingerprint(reversed_split):
        turns = rows["turn"].where(rows["split"] != reversed_split, -rows["turn"])
        return make_dialogue_data(rows.assign(turn=turns)).extract_features().spec.training_fingerprint

    assert compute_fingerprint("none") == compute_fingerprint("test") != compute_fingerprint("train")


@pytest.mark.parametrize(
    ("cell", "pattern"),
    [("second", r"turn 'second'(?s:.*)\{turn: null\}"), ("", "turn is empty"), ("1.0", r"turn 1\b.*row 3")],
)
def test_invalid_turn_is_reported_with_row(cell, pattern):
    rows = make_dialogues(5, 1).astype({"turn": str})
    rows.loc[2, "turn"] = cell
    rows.to_csv("manifest.csv", index=False)
    with pytest.raises(InputError, match=rf"manifest\.csv, row 4: id 'u002'.*{pattern}"):
        make_dialogue_data("manifest.csv").validate_corpus()
    make_dialogue_data("manifest.csv", columns={"turn": None}).validate_corpus()
    make_dialogue_data("manifest.csv", features={"a": Columns(["a"])}).validate_corpus()


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"features": {"x": Columns(["a", "Valence"]), "y": Context("x")}}, r"(?i)'y'.*'valence'"),
        (
            {"features": {"x": Columns(["arousal"]), "y": Context("x")}, "targets": ["valence", "arousal"]},
            r"'y'.*'arousal'",
        ),
        ({"features": {"words": Columns(["a"]), "y": Context("word")}}, r"'y'.*'word'.*'words'"),
        ({"features": {"x": Columns(["a"]), "y": Context("x"), "z": Context("y")}}, r"'z'.*Context.*'y'"),
        ({"columns": {"dialogue": None}}, r"dialogue.*'before'|'before'.*dialogue"),
    ],
)
def test_invalid_context_source_raises(settings, pattern):
    with pytest.raises(InputError, match=pattern):
        make_dialogue_data(make_dialogues(5, 1), **settings).validate_corpus()


@pytest.mark.slow
def test_check_extract_and_ablate_support_context(project, capsys):
    project.rows = rows = make_dialogues(5, 4, 10)
    rows["valence"] = rows.groupby(["dialogue", "speaker"])["a"].shift().fillna(0) + rows["c"] / 3
    project.data["features"] = {
        "ab": make_component("Columns", names=["a", "b"]),
        "before": make_component("Context", of="ab"),
    }
    project.config["trainer"]["max_epochs"] = 8
    main(project.write_arguments("check"))
    assert re.search(r"20 dialogues\D+10 to 10 turns", capsys.readouterr().out)
    exported = pd.read_parquet(project.export() / "features/before.parquet").drop(columns="id")
    assert_close(exported, compute_column_context(rows))
    run = project.run("ablate", "study")
    assert_results_match_predictions(run)
    assert run.get_score("ccc", features="ab+before") > 0.4 + run.get_score("ccc", features="ab")


@pytest.mark.slow
def test_layers_skips_context_and_best_config_includes_its_source(project, tiny, capsys):
    project.rows = make_dialogues(5, 1)
    project.data["folds"] = 2
    project.data["features"]["before"] = make_component("Context", of="ab")
    assert "layers" in project.get_error(capsys, command="layers")
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"))
    assert set(project.run("layers", "layers").results["features"]) == {"words"}
    project.config["study"]["subsets"] = [["before"]]
    best_config_path = project.run("ablate", "study").directory / "best/valence.yaml"
    main(["check", "--config", str(best_config_path)])


def test_transfer_rejects_dialogues_that_span_held_out_groups(project, capsys):
    project.rows = make_dialogues().assign(gender=lambda rows: np.where(rows.index % 2, "f", "m"))
    project.data["features"]["before"] = make_component("Context", of="ab")
    message = project.get_error(capsys, "--study.across", "gender", command="transfer")
    assert "dialogue" in message
    assert "gender" in message
