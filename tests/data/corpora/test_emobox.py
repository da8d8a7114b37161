"""Tests of the EmoBox recipe, on synthetic lists in the published layout."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prepare_helpers import create_empty_files, get_prepare_error, get_values, read_output, run_prepare, write_text_file

from affectnet.io.manifest import read_manifest

LABEL_MAP = {"hap": "Happy", "exc": "Happy", "ang": "Angry"}
SINGLE_FOLD = {(1, "train"): ["toy-a", "toy-b", "toy-c"], (1, "test"): ["toy-d", "toy-e"]}


def write_clips(emotions, speakers):
    """Write an empty recording for each of ``emotions``, and return EmoBox's fields key, wav, emo and spk."""
    names = "abcde"[: len(emotions)]
    clips = pd.DataFrame({"key": [f"toy-{name}" for name in names], "emo": emotions, "spk": speakers})
    clips["wav"] = [f"downloads/toy/{name}.wav" for name in names]
    create_empty_files(*("in/" + clips["wav"]))
    return clips


def write_emobox(clips, keys_by_list, label_map, suffixes=(".json", ".jsonl")):
    """Write a list for each (fold, split) in ``keys_by_list``, the STM file and the label map."""
    directory, clips = Path("in/data/toy"), clips.set_index("key", drop=False)
    for (fold, split), keys in keys_by_list.items():
        records = clips.loc[keys].drop(columns="spk").assign(dataset="toy", length=1.5, channel=1)
        contents = {
            ".json": records.drop(columns="key").to_json(orient="index", indent=4),
            ".jsonl": records.assign(type="raw", task="category").to_json(orient="records", lines=True),
        }
        for suffix in suffixes:
            write_text_file(directory / f"fold_{fold}/toy_{split}_fold_{fold}{suffix}", contents[suffix])
    stm_template = "{0.key} 1 {0.spk} 0 1.5 <id={0.key},lang=en,spk={0.spk},emotion={0.emo}> {0.emo}\n"
    write_text_file(directory / "data.seg.wrd.stm", "".join(map(stm_template.format, clips.itertuples())))
    write_text_file(directory / "label_map.json", json.dumps(label_map))
    return directory


def make_cross_validation_lists(keys, folds):
    folds, keys_by_list = np.asarray(folds), {}
    for fold in set(folds):
        keys_by_list |= {(fold, "test"): keys[folds == fold], (fold, "train"): keys[folds != fold]}
    return keys_by_list


@pytest.fixture
def four_clips():
    return write_clips(["hap", "exc", "ang", "neutral"], ["ann", "bo"] * 2)


@pytest.fixture
def five_clips():
    return write_clips(list("AXHAH"), list("ppqqr"))


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_manifest_has_folds_and_mapped_labels(four_clips, suffix):
    lists = make_cross_validation_lists(four_clips["key"], [1, 1, 2, 2])
    directory = write_emobox(four_clips, lists, LABEL_MAP, [suffix])
    assert get_values(run_prepare("emobox", directory), "audio", "fold", "speaker", "emotion", "source_emotion") == [
        ["in/downloads/toy/a.wav", "1", "ann", "happiness", "hap"],
        ["in/downloads/toy/b.wav", "1", "bo", "happiness", "exc"],
        ["in/downloads/toy/c.wav", "2", "ann", "anger", "ang"],
        ["in/downloads/toy/d.wav", "2", "bo", "neutral", "neutral"],
    ]
    single_fold = run_prepare("emobox", directory / "fold_2", "--overwrite").sort_index()
    assert single_fold["split"].tolist() == ["train", "train", "test", "test"]


def test_single_fold_becomes_split_column(four_clips):
    lists = {(1, "train"): ["toy-a", "toy-b"], (1, "valid"): ["toy-c"], (1, "test"): ["toy-d"]}
    write_emobox(four_clips.assign(start_time=0.5, end_time=2.25), lists, LABEL_MAP)
    manifest = run_prepare("emobox").sort_index()
    expected = [[split, "0.5", "2.25"] for split in ("train", "train", "dev", "test")]
    assert get_values(manifest, "split", "start", "end") == expected
    assert "fold" not in manifest


def test_errors_name_file_or_clip(four_clips, capsys):
    directory = write_emobox(four_clips, make_cross_validation_lists(four_clips["key"], [1, 2, 3, 3]), LABEL_MAP)
    shutil.rmtree("in/downloads")
    assert "in/downloads/toy/a.wav" in get_prepare_error(capsys, "emobox")
    write_text_file(directory / "label_map.json", '{\n"hap": }')
    assert "label_map.json, line 2" in get_prepare_error(capsys, "emobox")
    shutil.rmtree(directory / "fold_3")
    assert re.search("2 clips.*toy-c", get_prepare_error(capsys, "emobox"))
    shutil.copytree(directory, directory.with_name("second"))
    assert re.search(" 2 .*in/data/second", get_prepare_error(capsys, "emobox"))


def test_emodb_in_emobox_layout_matches_emodb_recipe(corpora):
    expected = run_prepare("emodb", corpora / "emodb")
    expected["fold"] = read_output(corpora / "emodb/emobox_folds.csv")["fold"]
    emotions = expected["emotion"].replace({"boredom": "boredem", "happiness": "happy", "sadness": "sad"})
    clips = pd.DataFrame({"key": expected.index, "wav": "downloads/emodb/wav/" + expected.index + ".wav"})
    clips = clips.assign(emo=emotions.to_numpy(), spk=expected["speaker"].to_numpy())
    lists = make_cross_validation_lists(clips["key"], expected["fold"])
    directory = write_emobox(clips, lists, {"boredem": "Boredom", "anger": "Angry"})
    Path("in/downloads").symlink_to(corpora)
    manifest = run_prepare("emobox", directory, "--overwrite").loc[expected.index]
    assert get_values(manifest, "speaker", "emotion", "fold") == get_values(expected, "speaker", "emotion", "fold")


def test_each_test_set_is_read_once(five_clips):
    names_by_split = {"train": "ab", "test": "c", "test1": "c", "test2": "d", "test3": "e"}
    lists = {(1, split): [f"toy-{name}" for name in names] for split, names in names_by_split.items()}
    directory = write_emobox(five_clips, lists, {})
    for path in directory.glob("fold_1/toy_test[123]_*.jsonl"):
        path.write_text(path.read_text().replace('"wav":', '"audio":').replace('"emo":', '"label":'))
    manifest = run_prepare("emobox").sort_index()
    assert manifest["split"].tolist() == ["train", "train", "test", "test2", "test3"]
    assert manifest["emotion"].tolist() == list("AXHAH")
    assert set(read_manifest(Path("out.csv"), [], []).breakdown_columns["test_set"]) == {"", "test", "test2", "test3"}


def test_list_names_without_second_underscore_are_read(five_clips):
    directory = write_emobox(five_clips, SINGLE_FOLD, {}, [".json"]) / "fold_1"
    (directory / "toy_test_fold_1.json").rename(directory / "toy_test_fold1.json")
    shutil.copy(directory / "toy_train_fold_1.json", directory / "toy_train_fold1.json")
    assert run_prepare("emobox").sort_index()["split"].tolist() == ["train"] * 3 + ["test"] * 2


def test_unrecognized_lists_and_unlisted_clips_warn(five_clips, capsys):
    write_emobox(five_clips, SINGLE_FOLD | {(1, "test"): ["toy-d"], (1, "exam"): ["toy-e"]}, {})
    assert len(run_prepare("emobox")) == 4
    warnings = capsys.readouterr().err
    assert "toy_exam_fold_1.json" in warnings
    assert "toy-e" in warnings


@pytest.mark.parametrize("file_name", ["label_map.json", "label_dict.json"])
def test_label_map_is_applied(five_clips, file_name):
    directory = write_emobox(five_clips, SINGLE_FOLD, {"A": "Angry", "H": "Happy", "X": "No-agreement"})
    (directory / "label_map.json").rename(directory / file_name)
    emotions = run_prepare("emobox").sort_index()["emotion"]
    assert emotions.tolist() == ["anger", "xxx", "happiness", "anger", "happiness"]


@pytest.mark.parametrize(
    ("speakers", "expected"),
    [
        (list("abcde"), []),
        ([f"{name}.wav" for name in "abcde"], []),
        ([f"toy-{name}" for name in "abcde"], []),
        (list("ppqde"), ["p", "p", "q", "Unknown", "Unknown"]),
        (list("aaccr"), list("aaccr")),
    ],
)
def test_clip_names_are_not_speakers(five_clips, speakers, expected):
    write_emobox(five_clips.assign(spk=speakers), SINGLE_FOLD, {})
    assert list(run_prepare("emobox").sort_index().get("speaker", [])) == expected
