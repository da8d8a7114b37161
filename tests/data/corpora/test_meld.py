"""Tests of the MELD recipe."""

import re

import pandas as pd
import pytest
from corpus_layouts import write_meld
from helpers import encode_audio, make_tone
from prepare_helpers import run_prepare


def get_summary_counts(output, split):
    """Return the counts in the line of ``output`` that summarizes the clip durations of ``split``."""
    (summary,) = re.findall(rf"\b{split} clips\b[^:]*: (.*)", output)
    return [int(item.split()[0]) for item in summary.split(", ")]


def test_unreadable_clips_are_marked_unused_and_listed(tmp_path, capsys):
    manifest = run_prepare("meld", write_meld(tmp_path / "in"))
    unreadable_ids, output = ["train_dia125_utt3", "dev_dia110_utt7"], capsys.readouterr().out
    assert manifest.query("split == 'unused'").index.tolist() == unreadable_ids
    assert all(row_id in output for row_id in unreadable_ids)
    assert len(manifest) == 21
    assert set(manifest["emotion"]) == {"happiness", "anger"}
    assert manifest["text"].iloc[0] == "It’s a good day"
    assert (manifest["dialogue"] + "_utt" + manifest["turn"] == manifest.index).all()
    assert manifest["audio"]["test_dia125_utt3"].endswith("output_repeated_splits_test/dia125_utt3.mp4")


@pytest.mark.parametrize("use_twins", [True, False])
def test_twin_replaces_clip_only_if_it_alone_matches_duration(tmp_path, capsys, use_twins):
    clip_directory = write_meld(tmp_path / "in") / "MELD.Raw/output_repeated_splits_test"
    # The table's duration is 0.7 s. Each pair has the durations of a clip and of its twin.
    for index, durations in enumerate([(2, 0.7), (0.7, 0.7), (2, 1), (None, 0.7)]):
        for prefix, duration in zip(("", "final_videos_test"), durations, strict=True):
            path = clip_directory / f"{prefix}dia125_utt{index}.mp4"
            path.unlink(missing_ok=True)
            if duration:
                encode_audio(path, "aac", 48_000, "mono", [make_tone(200, duration, 48_000)])
    manifest = run_prepare("meld", "in", *([] if use_twins else ["--no-twins"])).filter(like="test_", axis=0)
    twin_status = "twin taken" if use_twins else "twin left"
    assert manifest["clip_check"].tolist() == [twin_status, "fits", "differs", twin_status]
    assert manifest["audio"].str.contains("final_videos_test").tolist() == [use_twins, False, False, use_twins]
    assert manifest["split"].tolist() == ["test"] * 3 + ["test" if use_twins else "unused"]
    output = capsys.readouterr().out
    assert get_summary_counts(output, "train") == [8]
    assert get_summary_counts(output, "test") == [1, 2 if use_twins else 1, 1]


def test_clips_are_retained_without_times(tmp_path, capsys):
    table_path = write_meld(tmp_path / "in") / "MELD.Raw/test_sent_emo.csv"
    pd.read_csv(table_path).drop(columns=["StartTime", "EndTime"]).to_csv(table_path, index=False)
    assert run_prepare("meld").query("split == 'test'")["clip_check"].tolist() == ["no times"] * 4
    assert get_summary_counts(capsys.readouterr().out, "test") == [4]
