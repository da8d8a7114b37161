"""Generated folds never split a dialogue, and split a speaker only if they must."""

import numpy as np
import pytest
from dialogue_rows import make_dialogue_data, make_dialogues
from hypothesis import given, settings
from hypothesis import strategies as st
from split_assertions import create_splits, find_split_groups

from affectnet.data.splits.splitter import FoldSplitter
from affectnet.errors import InputError
from affectnet.features import Columns
from affectnet.runs.notes import NoteCode, has_code


def make_data(rows, **data_settings):
    """Return data without a Context, which does not affect the folds."""
    return make_dialogue_data(rows, features={"a": Columns(["a"])}, **data_settings)


def add_interviewer(rows):
    return rows.assign(speaker=rows["speaker"].astype(str).where(rows["turn"] % 2 == 0, "host"))


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([0, 2, 8, 200]), st.booleans())
def test_no_dialogue_is_split(seed, speaker_count, allow_shared_audio):
    rows = make_dialogues(turn_count=3).sample(frac=1, random_state=seed).drop(columns="speaker")
    if speaker_count:
        rows["speaker"] = np.random.default_rng(seed).integers(speaker_count, size=len(rows))
    splits = create_splits(make_data(rows, allow_shared_audio=allow_shared_audio))
    assert not find_split_groups(splits, rows["dialogue"])
    assert sorted(np.concatenate([fold.test for fold in splits.folds])) == list(range(len(rows)))


@pytest.mark.parametrize("folds", [5, "speaker"])
def test_dialogue_partners_are_held_out_together(folds):
    rows = make_dialogues()
    splits = create_splits(make_data(rows, folds=folds))
    assert len(splits.folds) == 5
    assert not find_split_groups(splits, rows["session"])
    assert splits.speaker_note.code == NoteCode.SPEAKER_INDEPENDENT


def test_only_the_interviewer_is_split():
    rows = add_interviewer(make_dialogues())
    splits = create_splits(make_data(rows))
    assert find_split_groups(splits, rows["speaker"]) == {"host"}
    assert splits.speaker_note.code == NoteCode.SPEAKER_OVERLAP
    with pytest.raises(InputError, match=r"data\.folds is 'speaker'.*\{dialogue: null\}"):
        make_data(rows, folds="speaker").validate_corpus()


@pytest.mark.parametrize("held_out_split", ["dev", "test"])
def test_split_speakers_are_noted_only_for_generated_folds(held_out_split):
    rows = add_interviewer(make_dialogues(session_count=6))
    rows["split"] = np.where(rows["session"] < 5, "train", held_out_split)
    assert has_code(create_splits(make_data(rows)).notes, NoteCode.SPLIT_SPEAKERS) == (held_out_split == "test")


def test_single_dialogue_is_rejected():
    with pytest.raises(InputError, match=r"\(1\).*\{dialogue: null\}"):
        make_data(make_dialogues().assign(dialogue="all")).validate_corpus()


def test_test_rows_do_not_link_training_speakers():
    rows = make_dialogues(session_count=6).assign(split=lambda rows: np.where(rows["session"] < 5, "train", "test"))
    overlapping_rows = rows.assign(speaker=rows["speaker"].where(rows["split"] == "train", rows.index % 10))
    assert create_splits(make_data(rows)).fingerprint == create_splits(make_data(overlapping_rows)).fingerprint


def test_transfer_keeps_dialogues_that_span_domains_intact():
    rows = make_dialogues().assign(role=lambda rows: rows["speaker"] % 2)
    for training_set in make_data(rows).copy_for_transfer("role").validate_corpus().training_sets.values():
        assert not find_split_groups(training_set.splits, rows["dialogue"])


def test_checkpoint_folds_are_reproduced_with_and_without_dialogue_grouping():
    rows = make_dialogues()
    specs = [make_data(table).extract_features().spec for table in (rows.drop(columns="dialogue"), rows)]
    assert specs[0].split_fingerprint != specs[1].split_fingerprint
    validated = make_data(rows).validate_corpus()
    for spec in specs:
        splitter = FoldSplitter(validated.corpus, validated.settings, validated.cache, spec)
        assert splitter.create_splits().fingerprint == spec.split_fingerprint


@pytest.mark.slow
def test_checkpoint_without_dialogue_grouping_reproduces_its_test_score(project):
    project.rows = make_dialogues().drop(columns="dialogue")
    run = project.fit()
    project.rows = make_dialogues()
    test_run = project.run("test", "tested", "--ckpt_path", run.checkpoint)
    assert test_run.get_score("ccc") == pytest.approx(run.get_score("ccc"))
