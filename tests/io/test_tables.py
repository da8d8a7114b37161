"""Reading of delimited, JSON and Parquet files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from affectnet.errors import DataError, InputError
from affectnet.io.tables.table import EmptyTableError, read_table, write_table

REFERENCE_CSV = 'id,text,speaker,valence\na,"Yes, well",03,0.5\nb,None,3,-1.25\nc,NA,x,\n'
CSV_VARIANTS = {
    "reference": REFERENCE_CSV,
    "bom_and_crlf": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
    "semicolons_and_decimal_commas": "id;text;speaker;valence\na;Yes, well;03;0,5\nb;None;3;-1,25\nc;NA;x;\n",
    "tabs": "id\ttext\tspeaker\tvalence\na\tYes, well\t03\t0.5\nb\tNone\t3\t-1.25\nc\tNA\tx\t\n",
    "title_and_blank_rows": "Ratings, valence\n\n" + REFERENCE_CSV.replace("\nb", "\n,,,\n\nb"),
    "header_case_and_spaces": REFERENCE_CSV.replace("id,text,speaker,valence", "ID, Text ,SPEAKER,Valence"),
    "r_index_and_na": '"","id","text","speaker","valence"\n"1","a","Yes, well","03",0.5\n"2","b","None","3",-1.25\n'
    '"3","c","NA","x",NA\n',
    "empty_columns": REFERENCE_CSV.replace("\n", ",,\n"),
}
FRAME = pd.DataFrame({"id": ["001", "b"], "text": ['Häpeä, "yes"', "no"], "valence": [0.5, None]})
WRITERS = {
    "lines.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True, force_ascii=False),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient, indent=1)
        for orient in ("records", "columns", "split", "table")
    },
    "index.json": lambda path: FRAME.set_index("id").to_json(path, orient="index"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "excel_unicode.txt": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16"),
    "big_endian.csv": lambda path: path.write_bytes(("\ufeff" + FRAME.to_csv()).encode("utf-16-be")),
}


def read_csv_text(directory, text):
    path = directory / "table.csv"
    path.write_bytes(text.encode())
    return read_table(path, ["id", "text", "valence"])


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_match_reference(tmp_path, variant):
    table = read_csv_text(tmp_path, CSV_VARIANTS[variant])
    issues = []
    assert table.frame.shape == (3, 4)
    assert table.get_strings("text").tolist() == ["Yes, well", "None", "NA"]
    assert table.get_strings("speaker").tolist() == ["03", "3", "x"]
    np.testing.assert_array_equal(table.get_numbers("valence", issues), [0.5, -1.25, np.nan])
    assert not issues


@pytest.mark.parametrize("file_name", WRITERS)
def test_json_and_utf16_match_source_frame(file_name):
    WRITERS[file_name](Path(file_name))
    table = read_table(Path(file_name), list(FRAME))
    issues = []
    assert table.get_strings("id").tolist() == ["001", "b"]
    assert table.get_strings("text").tolist() == FRAME["text"].tolist()
    np.testing.assert_array_equal(table.get_numbers("valence", issues), [0.5, np.nan])
    assert not issues


@pytest.mark.parametrize(
    ("text", "expected_row", "expected_value"),
    [
        pytest.param("id,text\na,Yes, well\n", 2, "3 cells", id="extra_cell"),
        pytest.param("id,text\na,x\nb\n", 3, "1 cells", id="missing_cell"),
        pytest.param('id,text\na,"open\nb,fine\n', 2, "quote", id="unclosed_quote"),
        pytest.param('id,text,valence\na,"I said no,1\nb,fine,2\nc,and he left",3\n', 2, "quote", id="quoted_rows"),
        pytest.param("id,text,text\na,b,c\n", None, "'text'", id="duplicate_column"),
    ],
)
def test_malformed_csv_reports_row(tmp_path, text, expected_row, expected_value):
    with pytest.raises(DataError) as error:
        read_csv_text(tmp_path, text)
    (issue,) = error.value.problems
    assert (issue.file, issue.row) == (tmp_path / "table.csv", expected_row)
    assert expected_value in issue.message


def test_table_without_data_rows_is_rejected(tmp_path):
    with pytest.raises(EmptyTableError, match=r"table\.csv"):
        read_csv_text(tmp_path, "id,text\n")


def test_missing_header_error_lists_expected_columns(tmp_path):
    with pytest.raises(InputError, match=r"table\.csv.*id, text, valence"):
        read_csv_text(tmp_path, "a,b\n1,2\n")


@pytest.mark.parametrize(
    ("file_name", "content", "pattern"),
    [
        ("a.jsonl", b'{"id": 1}\n{"id": 2,}\n', r"a\.jsonl.*line 2"),
        ("a.jsonl", b'{"id": 1}\n\n[2]\n', r"a\.jsonl, row 3"),
        ("a.csv", "id\na\nhyvä\n".encode("cp1252"), r"a\.csv, line 3:.*Windows-1252.*CSV UTF-8"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", r"a\.parquet.*git lfs pull"),
    ],
    ids=["invalid_json", "non_object_record", "legacy_encoding", "lfs_pointer"],
)
def test_unreadable_file_error_has_location(file_name, content, pattern):
    Path(file_name).write_bytes(content)
    with pytest.raises(InputError, match=pattern):
        read_table(Path(file_name), ["id"])


@pytest.mark.parametrize("cell", ["1,234", "high", "1e99", "inf"])
def test_ambiguous_or_invalid_number_is_reported(tmp_path, cell):
    issues = []
    read_csv_text(tmp_path, f'Title\nid,valence\na,1\n\nb,"{cell}"\n').get_numbers("valence", issues)
    (issue,) = issues
    assert issue.row == 5
    assert repr(cell) in issue.message
    assert "'valence'" in issue.message


def test_parquet_float_index_becomes_integer_ids(tmp_path):
    pd.DataFrame({"x": [0.5, None]}, index=pd.Index([7.0, 8.0], name="id")).to_parquet(tmp_path / "table.parquet")
    table = read_table(tmp_path / "table.parquet", ["id"])
    assert table.get_strings("id").tolist() == ["7", "8"]
    np.testing.assert_array_equal(table.get_numbers("x", []), [0.5, np.nan])


@given(
    st.lists(st.tuples(st.text('ab ,;"\t\nä😀').map(str.strip), st.floats(-1e6, 1e6)), min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
)
def test_pandas_csv_round_trip(tmp_path_factory, rows, dialect):
    separator, decimal_mark = dialect
    # A cell with separators on its first and last lines can be identical to rows after an unclosed quote.
    multiline_cells = [text.split("\n") for text, _ in rows if "\n" in text]
    assume(not any(separator in lines[0] and separator in lines[-1] for lines in multiline_cells))
    frame = pd.DataFrame(rows, columns=["text", "valence"]).rename_axis("id")
    table = read_csv_text(tmp_path_factory.mktemp("table"), frame.to_csv(sep=separator, decimal=decimal_mark))
    issues = []
    assert table.get_strings("text").tolist() == frame["text"].tolist()
    assert table.get_numbers("valence", issues).tolist() == frame["valence"].tolist()
    assert not issues


@given(st.lists(st.text("=+-@'1a ", min_size=1).map(str.strip), min_size=1, max_size=5))
def test_formula_escaping_round_trip(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(path, pd.DataFrame({"id": "row", "text": texts}))
    assert read_table(path, ["id"]).get_strings("text").tolist() == texts


def test_unquoted_tsv_preserves_quotation_marks(tmp_path):
    texts = ['"I said no', '"No," she said.', 'and he left"']
    table = read_csv_text(tmp_path, "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts)))
    assert table.get_strings("text").tolist() == texts


def test_r_row_names_are_dropped(tmp_path):
    (tmp_path / "r.txt").write_text('"id"\t"text"\n"1"\t"a"\t"Hi, you"\n"2"\t"b"\t"Bye"\n')
    table = read_table(tmp_path / "r.txt", ["id"])
    assert table.frame.to_dict("list") == {"id": ["a", "b"], "text": ["Hi, you", "Bye"]}
