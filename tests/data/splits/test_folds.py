"""The split rules."""

import numpy as np
import pandas as pd
import pytest
from helpers import assign_split, make_rows
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold
from split_assertions import create_splits, parse_integers

from affectnet import AffectData
from affectnet.errors import DataError, InputError
from affectnet.features import Columns
from affectnet.runs.notes import NoteCode


def make_data(rows, fold_count=5):
    rows.assign(a=np.arange(len(rows)) % 7).to_csv("manifest.csv", index=False)
    return AffectData("manifest.csv", [], {"a": Columns(["a"])}, folds=fold_count)


def test_manifest_split_is_used_without_unused_rows():
    rows = assign_split(make_rows())
    rows.loc[:9, "split"] = "unused"
    data = make_data(rows.assign(split=rows["split"].replace({"dev": "Validation", "test": "TEST"})))
    (fold,), ids = create_splits(data).folds, data.load_corpus().manifest.ids
    for split, manifest_split in [("train", "train"), ("val", "dev"), ("test", "test")]:
        assert ids[fold.get_row_indices(split, 0)].tolist() == rows["id"][rows["split"] == manifest_split].tolist()


def test_validation_folds_match_sklearn_group_kfold():
    rows = assign_split(make_rows(200, 23), dev=False)
    train_rows = rows[rows["split"] == "train"]
    expected_folds = GroupKFold(5).split(train_rows, groups=train_rows["speaker"].astype(int))
    for fold, (train, val) in zip(create_splits(make_data(rows)).folds, expected_folds, strict=True):
        assert fold.get_row_indices("train", 0).tolist() == train_rows.index[train].tolist()
        assert fold.get_row_indices("val", 0).tolist() == train_rows.index[val].tolist()
        assert fold.test.tolist() == rows.index[rows["split"] == "test"].tolist()


def test_fold_column_is_used_and_speaker_overlap_is_counted():
    rows = make_rows().assign(fold=lambda rows: 3 + rows.index % 4)
    splits = create_splits(make_data(rows))
    assert [fold.number for fold in splits.folds] == [3, 4, 5, 6]
    for fold in splits.folds:
        assert fold.test.tolist() == rows.index[rows["fold"] == fold.number].tolist()
        train_speakers, val_speakers = (rows["speaker"][fold.get_row_indices(split, 0)] for split in ("train", "val"))
        assert set(train_speakers).isdisjoint(val_speakers)
    assert splits.speaker_note.code == NoteCode.SPEAKER_OVERLAP
    assert parse_integers(splits.speaker_note) == [11, 11, 121]


def test_speaker_overlap_ignores_letter_case():
    rows = pd.DataFrame({"speaker": ["Ann", "bo", "ann", "cy"], "split": ["train", "dev", "test", "test"]})
    note = create_splits(make_data(rows)).speaker_note
    assert (note.code, parse_integers(note)) == (NoteCode.SPEAKER_OVERLAP, [1, 2, 1])


def test_manifest_without_speakers_is_not_speaker_independent():
    splits = create_splits(make_data(make_rows().drop(columns="speaker")))
    assert splits.speaker_note.code == NoteCode.SPEAKERS_UNKNOWN
    assert sorted(np.concatenate([fold.test for fold in splits.folds])) == list(range(121))


def test_too_few_speakers_are_rejected():
    with pytest.raises(InputError, match=r"speakers \(6\).* 7 .*data\.folds"):
        create_splits(make_data(make_rows(speaker_count=6), fold_count=7))
    with pytest.raises(InputError, match=r"speakers \(1\)"):
        create_splits(make_data(make_rows(speaker_count=1)))


def test_split_without_train_rows_is_rejected():
    with pytest.raises(DataError, match=r"(?s)train.*\{split: null\}"):
        create_splits(make_data(assign_split(make_rows()).replace({"train": "dev"})))


@given(st.lists(st.integers(1, 9), min_size=6, max_size=15), st.integers(2, 5), st.integers(0, 6))
def test_folds_partition_rows_and_speakers(speaker_sizes, fold_count, repeat):
    speakers = np.repeat(np.arange(len(speaker_sizes)), [size + 9 for size in speaker_sizes])
    folds = create_splits(make_data(pd.DataFrame({"speaker": speakers}), fold_count)).folds
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(speakers)))
    for fold in folds:
        partitions = [fold.get_row_indices(split, repeat) for split in ("train", "val", "test")]
        assert all(rows.size for rows in partitions)
        assert sorted(np.concatenate(partitions)) == list(range(len(speakers)))
        assert sum(len(set(speakers[rows])) for rows in partitions) == len(speaker_sizes)
