"""Error messages list at most 20 rows of each type, and contain no raw bytes or overlong cells."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import make_rows
from hypothesis import given, settings
from hypothesis import strategies as st

from affectnet.cli import main
from affectnet.errors import DataError, InputError, ValidationIssue, format_list, raise_for_issues, suggest_choice
from affectnet.features import FeatureTable
from affectnet.io.manifest import read_manifest
from affectnet.io.tables.table import read_table

TABLE_PATH = Path("table.csv")
WAV_BYTES = b"RIFF\x24\x08\0\0WAVEfmt " + bytes(range(256)) * 100


def make_issue(row, message, hint="correct it."):
    return ValidationIssue(TABLE_PATH, row, message, hint)


def capture_error(issues):
    with pytest.raises(DataError) as error:
        raise_for_issues(issues)
    return error.value


def get_listed_rows(message):
    return [int(row) for row in re.findall(r", row (\d+):", str(message))]


@pytest.mark.parametrize("row_count", [20, 21, 5000])
def test_error_lists_twenty_rows_and_stores_all(row_count):
    issues = [make_issue(row, f"unknown split 'x{row}'") for row in range(row_count)]
    error = capture_error(issues)
    assert get_listed_rows(error) == list(range(20))
    assert error.problems == issues
    assert (f"{row_count} in total" in str(error)) == (row_count > 20)


def test_environment_variable_disables_limit(monkeypatch):
    monkeypatch.setenv("AFFECTNET_LIST_ALL", "1")
    assert get_listed_rows(capture_error(make_issue(row, "empty") for row in range(99))) == list(range(99))
    assert format_list(range(2000)) == ", ".join(map(str, range(2000)))


def test_hints_with_same_template_share_limit():
    issues = (make_issue(row, "a code", f"set data.missing_values: {{c{row}x: [9]}}.") for row in range(500))
    assert len(get_listed_rows(capture_error(issues))) == 20


def test_frequent_issue_does_not_displace_rare_issues():
    issues = [make_issue(row, f"id 'u{row}': wav/{row}.wav is missing", "replace it.") for row in range(100)]
    issues.append(make_issue(100, "id 'u100': wav/100.wav is corrupt", "replace it."))
    issues.append(make_issue(101, "the speaker is empty", "name it."))
    assert get_listed_rows(capture_error(issues)) == [*range(19), 100, 101]


@pytest.mark.parametrize(
    "cell",
    [WAV_BYTES, {"bytes": WAV_BYTES}, str(WAV_BYTES), "word " * 9999, 'it\'s "so"' * 9999],
    ids=["bytes", "struct", "bytes_repr", "long_text", "nested_quotes"],
)
def test_messages_omit_raw_bytes_and_truncate_cells(cell):
    issue = make_issue(2, f"unknown label {cell!r} in column 'emotion'")
    for message in (str(issue), str(InputError(f"{cell!r} is in column 'emotion'"))):
        assert len(message) < 250
        assert "\\x" not in message
        assert message.endswith(" in column 'emotion'")
    assert len(suggest_choice("id", [str(cell)] * 100)) < 3500


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text(), st.integers(1, 500))
def test_issue_message_is_bounded_and_has_no_control_characters(text, repeat_count):
    message = make_issue(2, text * repeat_count).message
    assert len(message) <= 600
    assert not re.search(r"[\x00-\x08\x0b-\x1f]", message)


@pytest.mark.slow
def test_commands_print_twenty_bad_rows_and_store_all(capsys):
    rows = make_rows(150).assign(id=[f"utterance{index}" for index in range(150)])
    rows.assign(speaker=rows["speaker"].mask(rows.index < 50, "")).to_csv("manifest.csv", index=False)
    rows.assign(a="text").to_csv("new.csv", index=False)
    features = {"numbers": {"class_path": "Columns", "init_args": {"names": ["a", "b"]}}}
    data = {"manifest": "manifest.csv", "targets": ["valence"], "features": features, "skip_bad_rows": True}
    Path("config.yaml").write_text(yaml.safe_dump({"data": data}))
    for command in ("check", "fit --model LinearProbe --out run"):
        main([*command.split(), "--config", "config.yaml"])
        assert get_listed_rows("".join(capsys.readouterr())) == list(range(2, 22))
    assert get_listed_rows(yaml.safe_load(Path("run/provenance.yaml").read_text())["notes"]) == list(range(2, 52))
    with pytest.raises(SystemExit):
        main(["predict", "--ckpt_path", "run/model.ckpt", "--input", "new.csv", "--out", "predictions.csv"])
    assert get_listed_rows("".join(capsys.readouterr())) == list(range(2, 22))
    assert pd.read_csv("predictions.csv")["error"].notna().sum() == 150


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize("layout", ["struct", "bytes", "samples"])
def test_embedded_audio_is_one_issue_only_if_required(suffix, layout):
    contents = [WAV_BYTES + bytes([index % 29]) for index in range(30)]
    cells_by_layout = {
        "struct": [{"bytes": content, "path": "a.wav"} for content in contents],
        "bytes": contents,
        "samples": [{"array": list(content[-500:]), "sampling_rate": 16000} for content in contents],
    }
    frame = pd.DataFrame({"audio": cells_by_layout[layout], "text": "hello"})
    path = TABLE_PATH.with_suffix(suffix)
    getattr(frame, f"to_{suffix[1:]}")(path, index=False)
    issues = []
    manifest = read_manifest(path, [], issues)
    assert manifest.require_columns(["text"], issues)
    assert not manifest.require_columns(["audio"], issues)
    assert [(issue.file, issue.row) for issue in issues] == [(path, None)]
    assert manifest.get_strings("audio").nunique() == 29
    assert manifest.get_strings("audio").str.len().max() < 40


def test_parquet_binary_text_and_structs_without_bytes_are_read():
    pd.DataFrame({"id": ["ä".encode()], "audio": [{"bytes": None, "path": "a.wav"}]}).to_parquet("table.parquet")
    table = read_table(Path("table.parquet"), ["id"])
    assert table.frame.to_numpy().tolist() == [["ä", "a.wav"]]


@pytest.mark.parametrize("file_name", ["a.npz", "a.npy", "a.pkl", "a.bin", "a.csv"])
def test_binary_file_is_distinguished_from_legacy_encoding(file_name):
    np.savez("a.npz", id=["a"], features=[[0.5]])
    np.save("a.npy", [0.5])
    Path("a.pkl").write_bytes(pickle.dumps({"id": [0.5]}))
    Path("a.bin").write_bytes(b"\xf0\x01\x02\x03\0\xff")
    Path("a.csv").write_bytes("id\nhäpeä\n".encode("cp1252"))
    with pytest.raises(InputError, match=re.escape(file_name)) as error:
        read_table(Path(file_name), ["id"])
    is_text = file_name == "a.csv"
    assert ("Windows-1252" in str(error.value)) == is_text
    assert ("binary" in str(error.value)) != is_text


@pytest.mark.parametrize(("ids", "expected_rows"), [("abc" * 17, [None]), ("abca", [5])], ids=["frames", "duplicate"])
def test_feature_table_distinguishes_frame_rows_from_duplicate_id(ids, expected_rows):
    pd.DataFrame({"id": list("abc")}).to_csv("manifest.csv", index=False)
    pd.DataFrame({"id": list(ids), "AU01": 0.5}).to_csv(TABLE_PATH, index=False)
    issues = []
    FeatureTable(TABLE_PATH).read_values(read_manifest(Path("manifest.csv"), [], []), issues)
    assert [(issue.file, issue.row) for issue in issues] == [(TABLE_PATH, row) for row in expected_rows]
