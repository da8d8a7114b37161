"""Manifests with nonstandard sheets, times, missing-value codes and spellings."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import assign_split, make_component, make_rows, make_tone
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from python_api import load_corpus

from affectnet import Predictor
from affectnet.cli import main
from affectnet.errors import DataError, InputError
from affectnet.features import Columns, FeatureTable, Lexicon, OpenSmile, TextEncoder
from affectnet.io.tables.missing_codes import find_rating_codes

STARTS, ENDS = pd.Series([0, 1.2, 30, 62.5] * 2), pd.Series([1, 2.25, 61.5, None] * 2)
RECORDING_SECONDS = 70
EXPECTED_SPANS = list(zip(STARTS, ENDS.fillna(RECORDING_SECONDS), strict=True))
FULL_SPAN = (0, RECORDING_SECONDS)


@pytest.fixture
def workbook_rows():
    """Write book.xlsx with a codebook sheet and two data sheets, and return the rows of the sheet Pilot."""
    rows = make_rows()
    codebook = pd.DataFrame({"column": ["id", "valence"], "meaning": ["a name", "how pleasant"]})
    final_rows = rows.drop(columns="text").assign(valence=-rows["valence"], b=1)
    with pd.ExcelWriter("book.xlsx") as writer:
        codebook.to_excel(writer, sheet_name="Key")
        rows.to_excel(writer, sheet_name="Pilot", index=False)
        final_rows.to_excel(writer, sheet_name="Final", index=False)
    return rows


def test_ambiguous_manifest_sheet_requires_option(workbook_rows):
    with pytest.raises(InputError, match=r"'Pilot', 'Final'.*data\.sheet"):
        load_corpus(None, file="book.xlsx")
    corpus = load_corpus(None, file="book.xlsx", sheet="final")
    np.testing.assert_array_equal(corpus.values["valence"], -workbook_rows["valence"])
    with pytest.raises(InputError, match=r"'Finale'.*'Final'"):
        load_corpus(None, file="book.xlsx", sheet="Finale")


def test_ambiguous_feature_sheet_requires_argument(workbook_rows):
    for extractor in (FeatureTable("book.xlsx", ["b"]), Lexicon("book.xlsx", "id", ["b"])):
        with pytest.raises(InputError, match="'Pilot', 'Final'"):
            load_corpus(workbook_rows, {"b": extractor})
    corpus = load_corpus(workbook_rows, {"b": FeatureTable("book.xlsx", ["b"], sheet="Final")})
    assert (corpus.inputs.tables["b"] == 1).all(axis=None)
    assert Lexicon("book.xlsx", "id", ["b"], sheet="Final").word_lists["list"]["scores"]["u005"] == [1]


@pytest.fixture
def segment_rows():
    """Write two recordings, and return four rows for each, without time columns."""
    for index in range(2):
        soundfile.write(f"{index}.wav", make_tone(200 + index, RECORDING_SECONDS), 16_000)
    return make_rows(8)[["id", "valence"]].assign(audio=["0.wav"] * 4 + ["1.wav"] * 4)


def read_spans(rows, **options):
    clips = load_corpus(rows, {"voice": OpenSmile()}, **options).inputs.columns["audio"].items
    return [(clip.start / 16_000, clip.stop / 16_000) for clip in clips]


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: str(pd.to_timedelta(time, "s")),
        lambda time: "" if pd.isna(time) else f"{time // 60:02.0f}:{time % 60:05.2f}",
        lambda time: "NaT" if pd.isna(time) else f"0:{time // 60:02.0f}:{time % 60:06.3f}".replace(".", ","),
        lambda time: "" if pd.isna(time) else pd.to_timedelta(time, "s").isoformat(),
        lambda time: "" if pd.isna(time) else f"{time * 1000:.0f} ms",
    ],
    ids=["pandas", "minutes_seconds", "subtitle", "iso_8601", "milliseconds"],
)
def test_time_formats(segment_rows, format_time):
    assert read_spans(segment_rows.assign(start=STARTS.map(format_time), end=ENDS.map(format_time))) == EXPECTED_SPANS


def test_parquet_timedeltas_are_read_as_times(segment_rows):
    rows = segment_rows.assign(start=pd.to_timedelta(STARTS, "s"), end=pd.to_timedelta(ENDS, "s"))
    assert read_spans(rows, file="manifest.parquet") == EXPECTED_SPANS


def test_invalid_time_is_reported(segment_rows):
    with pytest.raises(DataError, match=r"row 2: '1:75'.*'start'"):
        read_spans(segment_rows.assign(start="1:75"))


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("start", "stop"),
        ("start_time", "end_time"),
        ("tmin", "tmax"),
        ("Begin Time - ss.msec", "End (s)"),
        ("alku", "loppu"),
    ],
)
def test_nonstandard_time_columns_require_mapping(segment_rows, start, end):
    rows = segment_rows.assign(**{start: STARTS, end: ENDS.fillna(RECORDING_SECONDS)})
    with pytest.raises(DataError) as error:
        read_spans(rows)
    (issue,) = error.value.problems
    assert repr(end) in issue.message
    assert f"end: {end}}}" in issue.hint
    assert read_spans(rows, columns={"start": start, "end": end}) == EXPECTED_SPANS
    assert read_spans(rows, columns={"start": None, "end": None}) == [FULL_SPAN] * 8


def test_duration_column_is_reported(segment_rows):
    with pytest.raises(DataError, match=r"(?s)'duration'.*\{end: null\}"):
        read_spans(segment_rows.assign(start=STARTS, duration=1))
    with pytest.raises(DataError, match=r"data\.columns.*'duration'"):
        read_spans(segment_rows.assign(start=1, duration=3), columns={"end": "duration"})


def test_time_column_with_one_segment_per_file_is_reported(segment_rows):
    with pytest.raises(DataError, match="'start_ms'"):
        read_spans(segment_rows[3:5].assign(start_ms=[1500, 20_000]))


def test_source_times_of_precut_clips_are_ignored(segment_rows):
    rows = segment_rows[3:5]
    assert read_spans(rows.assign(start_time=[120, 700], end_time=[190, 770])) == [FULL_SPAN] * 2
    timestamps = ["0:14:38,127", "0:15:58,001"]
    assert read_spans(rows.assign(StartTime=timestamps, duration=70, end_time=70)) == [FULL_SPAN] * 2


@pytest.mark.parametrize("code", [999, -99, -1, 9, 99, 45])
def test_rating_codes_require_declaration(code):
    rows = make_rows().assign(valence=lambda rows: (3 + rows["a"]).clip(1, 5))
    coded_rows = rows.assign(valence=rows["valence"].mask(rows.index.isin([3, 50, 51]), code))
    with pytest.raises(DataError) as error:
        load_corpus(coded_rows)
    assert [issue.row for issue in error.value.problems] == [5, 52, 53]
    assert re.match(rf"{code} .*'valence'.*1 to 5", error.value.problems[0].message)
    assert f"data.missing_values: {{valence: [{code}]}}" in error.value.problems[0].hint
    for missing_values in ([code], {"Valence": [code]}):
        values = load_corpus(coded_rows, missing_values=missing_values).values["valence"]
        np.testing.assert_array_equal(values, rows["valence"].mask(coded_rows["valence"] == code))
    assert load_corpus(coded_rows, real_values=[code]).values["valence"][3] == code


@pytest.mark.parametrize(
    "scale",
    [
        range(1, 10),
        range(-3, 4),
        (-1, 0, 1),
        (-1, 1),
        range(100),
        (1, 5, 9),
        range(-9, 10),
        range(-1, 3),
        range(-2, 4),
        range(-5, 1),
        range(-9, -4),
    ],
    ids=str,
)
def test_discrete_scales_have_no_codes(scale):
    assert not find_rating_codes(np.array([*scale] * 3, float))


@given(st.integers(0, 10**6), st.sampled_from(["normal", "uniform", "exponential"]), st.sampled_from([30, 1000]))
def test_continuous_ratings_have_no_codes(seed, distribution, row_count):
    assert not find_rating_codes(getattr(np.random.default_rng(seed), distribution)(size=row_count).round(3))


@pytest.mark.parametrize(
    ("scale", "codes"), [(range(1, 6), [-2, -1]), (range(1, 6), [8, 9]), (range(5), [-1]), (np.arange(11) / 10, [-1])]
)
def test_adjacent_codes_and_zero_based_scales(scale, codes):
    assert find_rating_codes(np.array([*scale] * 9 + codes * 2, float)) == codes


def test_codes_are_detected_in_raters_features_and_numeric_classes():
    rows = make_rows().assign(first=lambda rows: rows["valence"], group=np.arange(121) % 3 + 1)
    rows.loc[4, ["first", "a", "group"]] = -999
    rows[["id", "a"]].to_parquet("a.parquet")
    options = {
        "features": {"a": Columns(["a"]), "table": FeatureTable("a.parquet")},
        "raters": {"valence": ["first"]},
        "targets": {"valence": "auto", "group": "classification"},
    }
    with pytest.raises(DataError) as error:
        load_corpus(rows, **options)
    assert len(error.value.problems) == 4
    corpus = load_corpus(rows, missing_values={"valence": [-999], "a": [-999], "group": ["-999"]}, **options)
    feature_columns = [table["a"] for table in corpus.inputs.tables.values()]
    for values in (corpus.raters["valence"]["first"], corpus.values["group"], *feature_columns):
        assert np.flatnonzero(np.isnan(values)).tolist() == [4]


def test_check_prints_rating_range(project, capsys):
    main(project.write_arguments("check"))
    last_cells = [line.split()[-1] for line in capsys.readouterr().out.splitlines() if " rating" in line]
    assert last_cells[:2] == [f"{bound:.4g}" for bound in project.rows["valence"].agg(["min", "max"])]


def test_constant_target_is_rejected(project, capsys):
    project.rows = project.rows.assign(valence=2.5, emotion="joy")
    assert re.search(r"valence.*constant.*2\.5", project.get_error(capsys))
    assert re.search(
        r"emotion.*constant.*'joy'", project.get_error(capsys, "--data.targets", "{emotion: [joy, anger]}")
    )


def test_unicode_variants_and_placeholders_add_no_classes():
    labels = ["häpeä", unicodedata.normalize("NFD", "häpeä"), "ilo\u200b", "ilo", "-", "?", "--", "#VALUE!"]
    corpus = load_corpus(make_rows(8).assign(emotion=labels), targets=["emotion"])
    assert corpus.targets[0].classes == ("häpeä", "ilo")
    np.testing.assert_array_equal(corpus.values["emotion"], [0, 0, 1, 1, *[np.nan] * 4])


def test_minus_is_a_class_if_plus_is():
    corpus = load_corpus(make_rows(4).assign(emotion=list("+-0?")), targets=["emotion"])
    assert corpus.targets[0].classes == ("+", "-", "0")


@pytest.mark.parametrize(("file_name_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_paths_texts_and_headers_accept_any_unicode_form(file_name_form, table_form):
    path = Path(unicodedata.normalize(file_name_form, "ääni/häpeä.wav"))
    path.parent.mkdir()
    soundfile.write(path, make_tone(), 16_000)
    text = "audio,text,mielialä\nääni/häpeä.wav,häpeä,0.5\n"
    Path("manifest.csv").write_text(unicodedata.normalize(table_form, text), "utf-8")
    inputs = load_corpus(None, {"voice": OpenSmile(), "words": TextEncoder("never/loaded")}, ["mielialä"]).inputs
    assert inputs.columns["audio"].items[0].sample_count == 8000
    assert inputs.columns["text"].items == ["häpeä"]


@pytest.fixture
def zero_padded_rows():
    return make_rows().assign(id=[f"{index:03}" for index in range(121)])


@pytest.mark.parametrize("missing_rows", ["error", "fill"])
@pytest.mark.parametrize("dtype", [int, float])
def test_feature_table_joins_ids_without_leading_zeros(zero_padded_rows, missing_rows, dtype):
    zero_padded_rows[["a"]].assign(id=np.arange(121, dtype=dtype))[::-1].to_csv("a.csv", index=False)
    corpus = load_corpus(zero_padded_rows, {"a": FeatureTable("a.csv", missing_rows=missing_rows)})
    np.testing.assert_array_equal(corpus.inputs.tables["a"]["a"], zero_padded_rows["a"])


@pytest.mark.parametrize("missing_rows", ["error", "fill"])
def test_feature_table_with_misspelled_ids_is_not_filled(zero_padded_rows, missing_rows):
    zero_padded_rows[["a"]].assign(id="wav/" + zero_padded_rows["id"] + ".wav").to_csv("a.csv", index=False)
    with pytest.raises(DataError, match=r"'wav/000\.wav'.*\b120\b") as error:
        load_corpus(zero_padded_rows, {"a": FeatureTable("a.csv", missing_rows=missing_rows)}, skip_bad_rows=True)
    assert not any("fill" in issue.hint for issue in error.value.problems)


@pytest.mark.slow
def test_empty_feature_column_is_rejected_unless_empty_in_training(project, capsys):
    rows = project.rows = assign_split(project.rows).assign(always_empty=np.nan)
    project.data["features"]["ab"]["init_args"]["names"].append("always_empty")
    project.data["missing_values"] = [-999]
    checkpoint = project.fit().checkpoint

    for file_name, cell in {"empty_cell.csv": np.nan, "declared_code.csv": -999}.items():
        rows.assign(b=rows["b"].mask(rows.index == 0, cell)).to_csv(file_name)
    predictions = [Predictor(checkpoint).predict(name) for name in ("empty_cell.csv", "declared_code.csv")]
    assert_frame_equal(*predictions)

    rows.assign(b=9999)[:1].to_csv("undeclared_code.csv")
    assert re.search("9999.*'b'", Predictor(checkpoint).predict("undeclared_code.csv")["error"].item())

    rows.assign(b=np.nan).to_csv("empty_column.csv")
    with pytest.raises(InputError, match="column 'b'"):
        Predictor(checkpoint).predict("empty_column.csv")
    project.rows = rows.assign(b=rows["b"].mask(rows["split"] == "test"))
    assert "column 'b'" in project.get_error(capsys, "--ckpt_path", checkpoint, command="test")
    assert re.search(r"'b'.*'ab'.*\btest\b", project.get_error(capsys))


@pytest.mark.slow
@pytest.mark.parametrize("time_column", ["start", "onset"])
def test_predict_ignores_start_only_if_training_manifest_had_it(project, time_column):
    project.add_audio()
    rows = project.rows = project.rows.assign(**{time_column: 0.11}, stop=0.15)
    project.data["features"] = {
        "loud": make_component("custom_components.Loudness"),
        "stop": make_component("Columns", names=["a", "stop"]),
    }
    project.data["columns"] = {"start": None}
    predictor = Predictor(project.fit().checkpoint, trust=True)
    rows[:-1].to_csv("other.csv")
    assert_frame_equal(predictor.predict("other.csv"), predictor.predict("manifest.csv")[:-1], atol=1e-4)
    rows.assign(start=0.05).to_csv("segments.csv")
    assert ("start" in predictor.predict("segments.csv")) == (time_column != "start")
