"""Generated folds avoid leakage, and leakage in the manifest's split or in the features is rejected."""

import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import assign_split, make_component, make_rows, select_rows
from scipy import stats
from split_assertions import create_splits, find_split_groups, get_note, parse_integers

from affectnet import AffectData
from affectnet.cli import main
from affectnet.errors import DataError, InputError
from affectnet.features import Columns, OpenSmile, TextEncoder
from affectnet.runs.notes import NoteCode

# Recordings are identified by their samples if a feature reads audio, and otherwise by their paths.
with_and_without_audio_features = pytest.mark.parametrize(
    "features", [None, {"a": Columns(["a"])}], ids=["by samples", "by path"]
)


def make_noise(seed, seconds=0.3, sample_rate=16_000):
    sample_count = int(seconds * sample_rate)
    return (np.random.default_rng(seed).normal(0, 3000, sample_count) * np.hanning(sample_count)).astype(np.int16)


def write_clips(rows, sample_rate=16_000):
    """Write a different noise clip for each row, and return ``rows`` with their paths."""
    for index in rows.index:
        soundfile.write(f"{index}.wav", make_noise(index, sample_rate=sample_rate), sample_rate)
    return rows.assign(audio=[f"{index}.wav" for index in rows.index])


def split_rows(rows, features=None, targets=("valence",), **settings):
    rows.to_csv("manifest.csv", index=False)
    return create_splits(AffectData("manifest.csv", list(targets), features or {"voice": OpenSmile()}, **settings))


def get_single_issue(*args, **kwargs):
    """Return the only issue that ``split_rows`` raises."""
    with pytest.raises(DataError) as error:
        split_rows(*args, **kwargs)
    (issue,) = error.value.problems
    return issue


@with_and_without_audio_features
@pytest.mark.parametrize("has_segments", [False, True])
def test_rows_of_a_recording_share_a_fold_without_speakers(features, has_segments):
    rows = write_clips(make_rows(12)).loc[np.arange(36) // 3].drop(columns=["id", "speaker"]).reset_index(drop=True)
    if has_segments:
        rows = rows.assign(start=rows.index % 3 / 10, end=rows.index % 3 / 10 + 0.1)
    assert not find_split_groups(split_rows(rows, features), rows["audio"])
    rows["split"] = np.where(rows.index < 10, "test", "train")
    with pytest.raises(DataError, match=r"row 1[123]: .*\b(train|test)\b.*\b(train|test)\b.*row 1[123]"):
        split_rows(rows, features)
    assert len(split_rows(rows, features, allow_shared_audio=True).folds) == 5


@pytest.mark.slow
def test_random_ratings_of_repeated_rows_are_not_learnable(project, capsys):
    rng = np.random.default_rng(0)
    utterances = pd.DataFrame(rng.normal(size=(60, 30))).add_prefix("x").assign(valence=rng.normal(size=60))
    project.rows = utterances.loc[np.arange(300) // 5]
    project.data["features"] = {"x": make_component("Columns", names=list(utterances)[:30])}
    assert project.fit("run", "--trainer.max_epochs", 10).get_score("ccc") < 0.25
    project.rows = project.rows.assign(split=np.resize(["train", "dev", "test"], 300))
    (line,) = (line for line in project.get_error(capsys).splitlines() if "row 3:" in line)
    assert all(term in line for term in ("features", "dev", "train", "row 2"))


def test_scripted_texts_and_missing_paths_do_not_link_rows():
    texts = np.resize(["Kids talk by the door.", "Dogs sit by the door."], 121)
    rows = make_rows().drop(columns="speaker").assign(text=texts)
    for manifest in (rows, rows.assign(audio="NA")):
        splits = split_rows(manifest, {"words": TextEncoder("never/loaded")})
        assert get_note(splits, NoteCode.SPLIT_RULE).message.startswith("121 rows in 5 folds,")


@with_and_without_audio_features
def test_turns_of_two_speakers_may_overlap_slightly(features):
    soundfile.write("all.wav", make_noise(0, 34), 16_000)
    rows = make_rows(33).assign(audio="all.wav", start=range(33), end=np.arange(33) + 1.4)
    for manifest in (rows, assign_split(rows)):
        assert split_rows(manifest, features, folds=11).speaker_note.code == NoteCode.SPEAKER_INDEPENDENT


def test_repeated_long_texts_share_a_fold_and_short_texts_are_counted():
    texts = [f"this is sentence number {index // 2}" for index in range(40)] + ["Yeah."] * 20
    rows, features = make_rows(60).drop(columns="speaker").assign(text=texts), {"words": TextEncoder("never/loaded")}
    splits = split_rows(rows, features)
    assert not find_split_groups(splits, np.r_[np.arange(40) // 2, np.arange(40, 60)])
    note = get_note(splits, NoteCode.REPEATED_TEXTS)
    assert parse_integers(note) == [20] and "'text'" in note.message
    assert len(split_rows(rows.assign(split=["train", "test"] * 30), features).folds) == 5


def write_duplicate(kind, sample_rate):
    """Write a file that contains the samples of 0.wav, and return its path."""
    samples = make_noise(0, sample_rate=sample_rate)
    path = "duplicate.flac" if kind == "flac" else "duplicate.wav"
    match kind:
        case "copy":
            shutil.copy("0.wav", path)
        case "flac":
            soundfile.write(path, samples, sample_rate)
        case "stereo float":
            soundfile.write(path, np.c_[samples, samples] / 32768, sample_rate, "FLOAT")
        case "trimmed and padded":
            soundfile.write(path, np.pad(samples[7:-300], (0, 900)), sample_rate)
        case "segment":
            soundfile.write(path, np.r_[make_noise(99), samples, make_noise(98)], sample_rate)
    return path


@pytest.mark.parametrize(
    ("kind", "sample_rate"),
    [
        ("copy", 16_000),
        ("flac", 16_000),
        ("flac", 44_100),
        ("stereo float", 16_000),
        ("trimmed and padded", 16_000),
        ("segment", 16_000),
    ],
)
def test_identical_samples_are_detected_in_any_file(kind, sample_rate):
    rows = write_clips(make_rows(33), sample_rate).assign(start=np.nan, end=np.nan)
    rows.loc[7, "audio"] = write_duplicate(kind, sample_rate)
    if kind == "segment":
        rows.loc[7, ["start", "end"]] = [0.3, 0.6]
    assert not find_split_groups(split_rows(rows), rows["speaker"].replace("07", "00"))
    for manifest in (assign_split(rows), rows.assign(fold=rows.index % 3)):
        issue = get_single_issue(manifest)
        assert issue.row == 9 and "row 2" in issue.message and "data.allow_shared_audio" in issue.hint
    splits = split_rows(assign_split(rows), allow_shared_audio=True)
    assert parse_integers(get_note(splits, NoteCode.SHARED_AUDIO)) == [1]
    assert splits.speaker_note.code == NoteCode.SPEAKER_OVERLAP


def test_digital_silence_is_not_a_duplicate():
    rows = assign_split(write_clips(make_rows(33)))
    for index in (0, 7):
        soundfile.write(f"{index}.wav", np.zeros(4000), 16_000)
    assert split_rows(rows).speaker_note.code == NoteCode.SPEAKER_INDEPENDENT


def test_single_recording_without_speakers_requires_allow_shared_audio():
    soundfile.write("all.wav", make_noise(0, 30), 16_000)
    rows = make_rows(30).drop(columns="speaker").assign(audio="all.wav", start=range(30), end=range(1, 31))
    with pytest.raises(InputError, match=r"recordings \(1\).*data\.allow_shared_audio"):
        split_rows(rows)
    assert len(split_rows(rows, allow_shared_audio=True).folds) == 5


TARGET_COPIES = {
    "identical": lambda rows: rows["valence"],
    "rescaled and negated": lambda rows: (3 - rows["valence"] / 7).round(4),
    "rounded": lambda rows: (rows["valence"] / 10).round(),
    "thresholded": lambda rows: (rows["valence"] > 50) * 1,
    "with missing values": lambda rows: rows["valence"].mask(rows.index % 3 == 0),
    "noisy": lambda rows: rows["valence"] + rows["c"] / 10,
    "imputed": lambda rows: rows["valence"].mask(rows.index < 6, 50),
    "z-scored by speaker": lambda rows: rows.groupby("speaker")["valence"].transform(stats.zscore),
    "rater": lambda rows: rows["first"],
    "class codes": lambda rows: rows["emotion"].map({"joy": 2, "anger": 7, "sadness": 1}),
    "stale class codes": lambda rows: rows["emotion"].map({"joy": 2, "anger": 7, "sadness": 1}).mask(rows.index < 3, 7),
    "class indicator": lambda rows: (rows["emotion"] == "sadness") * 1,
}


@pytest.mark.parametrize("kind", TARGET_COPIES)
def test_target_copy_in_features_is_rejected_unless_trusted(kind):
    rows = make_rows().assign(first=lambda rows: rows["valence"] + 9 * rows["c"], x=TARGET_COPIES[kind])
    target = "emotion" if "class" in kind else "valence"
    settings = {"targets": [target], "raters": {"valence": ["first"]}}
    issue = get_single_issue(rows, {"all": Columns(["a", "b", "x", "valence"])}, **settings)
    assert all(term in issue.message for term in ("'all'", "'x'", target))
    assert "data.trusted_columns" in issue.hint
    split_rows(rows, {"x": Columns(["x"])}, trusted_columns=["X"], **settings)


def test_declared_and_target_named_rater_columns_are_rejected(project, capsys):
    rows = project.rows
    project.rows = rows.assign(valence_1=rows["valence"] + 9 * rows["c"], valence_2=rows["valence"] - 9 * rows["c"])
    project.rows[["id", "a", "valence_1", "valence_2"]].to_csv("table.csv", index=False)
    project.data["features"] = {"table": make_component("FeatureTable", path="table.csv")}
    assert "valence_1, valence_2" in project.get_error(capsys, command="check")
    message = project.get_error(capsys, "--data.raters", "{valence: [valence_2]}")
    assert "'valence_2'" in message and "valence_1" not in message


def test_undeclared_rater_columns_are_rejected():
    rows = make_rows().assign(r1=lambda rows: rows["valence"] + 9 * rows["c"])
    rows["r2"] = 2 * rows["valence"] - rows["r1"]
    message = get_single_issue(rows, {"all": Columns(["a", "r1", "b", "r2"])}).message
    assert "r1, r2" in message and "valence" in message


def test_undeclared_vote_columns_are_rejected():
    rows = make_rows()
    votes = 3 * pd.get_dummies(rows["emotion"], "votes") + np.random.default_rng(0).integers(0, 3, (121, 3))
    message = get_single_issue(rows.join(votes), {"all": Columns(list(votes))}, ["emotion"]).message
    assert "votes_anger, votes_joy, votes_sadness" in message and "emotion" in message


@pytest.mark.parametrize("target", ["valence", "emotion"])
def test_index_of_a_table_sorted_by_target_is_rejected(target):
    rows = make_rows().round({"valence": -1}).assign(valence=lambda rows: rows["valence"] + 0.5).sort_values(target)
    message = get_single_issue(rows.assign(index=range(121)), {"all": Columns(["a", "index"])}, [target]).message
    assert "'index'" in message and target in message


def test_sparse_and_predictive_features_are_accepted():
    rows = pd.concat([make_rows(), pd.DataFrame(np.eye(121)).add_prefix("rare")], axis=1)
    features = {"all": Columns(["a", "b", *rows.filter(like="rare")])}
    assert len(split_rows(rows, features, ["valence", "arousal", "emotion"]).folds) == 5


def test_label_column_as_text_input_is_rejected():
    issue = get_single_issue(make_rows(), {"words": TextEncoder("never/loaded", input="emotion")}, ["emotion"])
    assert "'emotion'" in issue.message


@pytest.mark.parametrize(
    ("first_spelling", "second_spelling"),
    [
        ("3", "3.0"),
        ("3", "3,0"),
        ("Ann O'Neil", "Ann_O’Neil"),
        ("Ann Lee", "ann  lee"),
        ("Ann", "Ann\u200b"),
        ("A B", "A\u00a0B"),
        ("Mä", "Ma\u0308"),
    ],
)
def test_spelling_variants_are_one_speaker(first_spelling, second_spelling):
    rows, features = make_rows(), {"a": Columns(["a"])}
    renamed_rows = rows.assign(speaker=rows["speaker"].replace({"00": first_spelling, "07": second_spelling}))
    splits = split_rows(renamed_rows, features)
    assert not find_split_groups(splits, rows["speaker"].replace("07", "00"))
    assert (splits.speaker_note.code, parse_integers(splits.speaker_note)) == (NoteCode.SPEAKER_INDEPENDENT, [10])
    note = split_rows(renamed_rows.assign(split=assign_split(rows)["split"]), features).speaker_note
    assert (note.code, parse_integers(note)) == (NoteCode.SPEAKER_OVERLAP, [1, 3, 11])


@pytest.mark.parametrize("label", ["Unknown", "UNK", "?", "-", "None", "unknown_speaker", "<unk>", "-1"])
def test_unknown_speakers_are_counted(label):
    rows = make_rows().assign(speaker=lambda rows: rows["speaker"].mask(rows.index % 3 == 0, label))
    note = split_rows(rows, {"a": Columns(["a"])}).speaker_note
    assert (note.code, parse_integers(note)) == (NoteCode.SPEAKERS_UNKNOWN, [41])


@pytest.mark.slow
@pytest.mark.parametrize("speaker_count", [2, 3, 4])
def test_few_speakers_get_one_fold_each(project, speaker_count):
    project.rows = make_rows(speaker_count=speaker_count)
    run = project.fit("run", "--trainer.max_epochs", 20)
    test_rows = select_rows(run.predictions, split="test").query("fold != 'all'").merge(project.rows)
    assert test_rows.groupby("fold")["speaker"].nunique().tolist() == [1] * speaker_count
    assert "speaker_independent" in run.provenance["note_codes"]
    assert run.get_score("ccc") > 0.5


@pytest.mark.slow
def test_checkpoint_ignores_equal_names_but_rejects_training_audio_in_another_corpus(project, capsys):
    project.rows = write_clips(make_rows(44))
    project.data["features"]["voice"] = make_component("custom_components.Loudness")
    checkpoint = project.fit().checkpoint
    for index in range(44):
        soundfile.write(f"{index}.flac", make_noise(100 + index), 16_000)
    project.rows = make_rows(44, seed=1).assign(split="test", audio=[f"{index}.flac" for index in range(44)])
    codes = project.run("test", "other", "--ckpt_path", checkpoint).provenance["note_codes"].keys()
    assert "speakers_unknown" in codes
    assert codes.isdisjoint({"speaker_overlap", "repeated_ids", "speaker_independent"})
    soundfile.write("5.flac", make_noise(9), 16_000)
    for rows in (project.rows, project.rows.assign(start=0.01)):
        project.rows = rows
        message = project.get_error(capsys, "--ckpt_path", checkpoint, command="test")
        assert "row 7: id 'u005'" in message and "data.allow_shared_audio" in message


def test_check_warns_of_conflicting_labels_and_long_clips(project, capsys):
    project.rows = write_clips(make_rows(33))
    shutil.copy("0.wav", "11.wav")
    soundfile.write("5.wav", make_noise(5, 20), 16_000)
    project.data["features"] = {"voice": make_component("OpenSmile")}
    main(project.write_arguments("check"))
    lines = capsys.readouterr().out.splitlines()
    for terms in (
        ["row 13: id 'u011'", "row 2 (id 'u000')", "valence"],
        ["row 7: id 'u005'", "5.wav", "20 s", "0.3 s"],
    ):
        assert any(all(term in line for term in terms) for line in lines), terms
