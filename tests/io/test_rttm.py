"""The RTTM reader agrees with pyannote's, and accepts the files that people and programs really write."""

from pathlib import Path

import pytest
from conversations import TURNS, format_rttm
from hypothesis import given
from hypothesis import strategies as st
from pyannote.core import Annotation, Segment
from pyannote.database.util import load_rttm

from affectnet import InputError
from affectnet.io.rttm import read_rttm

CLEAN_TEXT = format_rttm("call")
OTHER_RECORDS = "SPKR-INFO call 1 <NA> <NA> <NA> unknown ann <NA> <NA>\nLEXEME call 1 0.5 0.2 hi lex ann <NA> <NA>\n"
VARIANTS = {
    "comments": f";; by hand\n# version 2\n\n{CLEAN_TEXT}".replace("<NA>\n", "<NA> ;; checked twice\n").encode(),
    "other records": (OTHER_RECORDS + CLEAN_TEXT).encode(),
    "tabs": CLEAN_TEXT.replace(" ", "\t").encode(),
    "alignment": CLEAN_TEXT.replace(" ", "   ").encode(),
    "bom and crlf": CLEAN_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "concatenated boms": b"".join(line.encode("utf-8-sig") for line in CLEAN_TEXT.splitlines(keepends=True)),
    "utf-16": CLEAN_TEXT.encode("utf-16"),
    "decimal commas": CLEAN_TEXT.replace(".", ",").encode(),
    "nine fields": CLEAN_TEXT.replace(" <NA>\n", "\n").encode(),
    "eight fields": CLEAN_TEXT.replace(" <NA> <NA>\n", "\n").encode(),
    "confidence": CLEAN_TEXT.replace("<NA> <NA>\n", "0.9 <NA>\n").encode(),
    "no file id": format_rttm("<NA>").encode(),
    "pyannote's id for a waveform": format_rttm("waveform").encode(),
}


def read_turns(content):
    Path("call.rttm").write_bytes(content)
    return {
        file_id: [(turn.speaker, turn.start, turn.end) for turn in turns]
        for file_id, turns in read_rttm(Path("call.rttm")).items()
    }


names = st.sampled_from(["a", "SPEAKER_00", "häpeä", "007", "x.y"])


@given(st.lists(st.tuples(names, names, st.floats(0, 5000), st.floats(0.01, 100)), min_size=1, max_size=8))
def test_reader_agrees_with_pyannote(records):
    with Path("turns.rttm").open("w") as file:
        for file_id, speaker, start, duration in records:
            annotation = Annotation(uri=file_id)
            annotation[Segment(start, start + duration)] = speaker
            annotation.write_rttm(file)
    expected = {
        file_id: sorted((name, turn.start, turn.end) for turn, _, name in annotation.itertracks(yield_label=True))
        for file_id, annotation in load_rttm("turns.rttm").items()
    }
    actual = read_turns(Path("turns.rttm").read_bytes())
    assert {file_id: sorted(turns) for file_id, turns in actual.items()} == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_clean_turns(variant):
    assert read_turns(VARIANTS[variant]) == {"call": TURNS}


def test_spaces_in_names_do_not_merge_speakers():
    turns = [("Speaker 1", 0, 1), ("Speaker 2", 1, 2)]
    assert read_turns(format_rttm("call 3 2024 01", turns).encode()) == {"call 3 2024 01": turns}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("SPEAKER call 1 <NA> 2 <NA> <NA> ann <NA> <NA>", "start must be .* got '<NA>'"),
        ("SPEAKER call 1 1 -2 <NA> <NA> ann <NA> <NA>", "duration must be .* got '-2'"),
        ("SPEAKER call 1 1 nan <NA> <NA> ann <NA> <NA>", "duration must be .* got 'nan'"),
        ("SPEAKER call 1 1e999 1 <NA> <NA> ann <NA> <NA>", "start must be .* got '1e999'"),
        ("SPEAKER call 1 2 <NA> <NA> ann <NA> <NA>", "duration must be .* got '<NA>'"),
        ("SPEAKER call 1 1 2 <NA> <NA> <NA> <NA> <NA>", "name is <NA>"),
        ("SPEAKER call 1 1 2 ann", "has 6 fields"),
        ("start,end,speaker", "'start,end,speaker' is not an RTTM record type"),
    ],
)
def test_malformed_line_is_reported_with_its_number(line, message):
    with pytest.raises(InputError, match=rf"call.rttm, row 5: .*{message}.*\n.*Remedy: write each turn as SPEAKER"):
        read_turns(f"{CLEAN_TEXT}{line}\n".encode())
