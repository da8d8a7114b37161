"""Frame-level tables: their files, their validation, and their use in fit, export and predict."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import RAW_AUDIO, make_component, make_rows
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from affectnet import AffectData, Predictor
from affectnet.cli import main
from affectnet.errors import InputError
from affectnet.features import FrameTable
from affectnet.io.manifest import read_manifest
from affectnet.io.tables.table import InMemoryTable

OPENFACE = """frame, face_id, timestamp, confidence, success, gaze_0_x, AU01_r, AU12_r, AU01_c, valence
1, 0, 0.000, 0.98, 1, 0.1, 1.0, 2.0, 1.00, 5
2, 0, 0.500, 0.03, 0, 0.0, 0.0, 0.0, 0.00, 5
3, 0, 1.000, 0.98, 1, 0.3, 3.0, 2.5, 0.00, 5
4, 0, 1.500, 0.98, 1, -0.4, 5.0, , 1.00, 5
"""
OPENFACE_VALUES = np.array([[0.1, 1, 2, 1], [np.nan] * 4, [0.3, 3, 2.5, 0], [-0.4, 5, np.nan, 1]], np.float32)


def read_frames(feature, **columns):
    """Return the frames of a manifest with ``columns`` and the target valence, and the issues."""
    issues = []
    manifest = read_manifest(InMemoryTable.from_frame(pd.DataFrame(columns)), ["valence"], issues)
    return feature.read_frames(manifest, issues), issues


def read_file(name, content, **arguments):
    if content is not None:
        Path(name).write_text(content)
    return read_frames(FrameTable("face", **arguments), id=["x"], face=[name])


def make_long_table(rows):
    """Return frames in which the mean of smile is the row's a, and that of frown is noise."""
    rng = np.random.default_rng(0)
    tables = []
    for index, row in enumerate(rows.itertuples()):
        noise = rng.normal(size=(2, 3 + index % 4))
        columns = {"smile": row.a + noise[0] - noise[0].mean(), "frown": noise[1], "valence": row.valence}
        tables.append(pd.DataFrame({"id": row.id, "frame": range(noise.shape[1])} | columns))
    return pd.concat(tables, ignore_index=True)


def write_row_files(rows, directory="faces"):
    Path(directory).mkdir()
    for row_id, frames in make_long_table(rows).groupby("id"):
        frames.drop(columns="id").to_csv(f"{directory}/{row_id}.csv", index=False)
    return rows.assign(face=directory + "/" + rows["id"] + ".csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", OPENFACE),
        ("semicolons.csv", OPENFACE.replace(", ", ";").replace(".", ",")),
        ("titled.csv", "Session 1\n\n" + OPENFACE),
        ("tabs.tsv", OPENFACE.replace(", ", "\t")),
    ],
)
def test_openface_file_loses_its_metadata_target_and_failed_frames(name, content):
    frames, issues = read_file(name, content)
    assert not issues
    assert frames.columns == ["gaze_0_x", "AU01_r", "AU12_r", "AU01_c"]
    assert_array_equal(frames.sequences[0], OPENFACE_VALUES, strict=True)
    expected = pd.DataFrame(OPENFACE_VALUES).pipe(lambda table: np.c_[table.mean(), table.std(ddof=0)].ravel())
    assert_allclose(frames.pool().iloc[0], expected, atol=1e-6)


def test_columns_select_by_wildcard_and_by_exact_name():
    frames, _ = read_file("a.csv", OPENFACE, columns=["au*_r", "confidence"])
    assert list(frames.pool())[::2] == ["AU01_r_mean", "AU12_r_mean", "confidence_mean"]


def test_py_feat_file_keeps_only_its_measures():
    header = ",FaceRectX,FaceScore,AU01,happiness,Identity,Identity_1,input,frame,approx_time"
    frames, issues = read_file("a.csv", f"{header}\n0,212.5,0.99,0.25,0.5,Person_0,0.1,a.mp4,0,00:00\n")
    assert (frames.columns, frames.sequences[0].tolist(), issues) == (["AU01", "happiness"], [[0.25, 0.5]], [])


@pytest.mark.parametrize("content", ["x;y\n1,5;2\n", "x\ty\n1.5\t2\n", ",0,1\n0,1.5,2\n"])
def test_file_may_have_only_feature_columns(content):
    assert read_file("a.csv", content)[0].sequences[0].tolist() == [[1.5, 2]]


def test_array_is_read_whole_and_pickles_are_rejected():
    np.save("a.npy", OPENFACE_VALUES)
    assert_array_equal(read_file("a.npy", None)[0].sequences[0], OPENFACE_VALUES, strict=True)
    assert "a.npy has 4 columns, but 2 are expected" in read_file("a.npy", None, columns=["0", "1"])[1][0].message
    np.save("a.npy", np.array([[{}]]))
    assert "a.npy cannot be read" in read_file("a.npy", None)[1][0].message
    np.save("a.npy", np.ones(3))
    assert "has the shape (3,)" in read_file("a.npy", None)[1][0].message


def test_start_and_end_select_the_frames_of_a_shared_file():
    Path("a.csv").write_text(OPENFACE)
    rows = {"id": ["x", "y"], "face": "a.csv", "start": [None, 1.0], "end": [1.0, None]}
    frames, issues = read_frames(FrameTable("face"), **rows)
    assert not issues
    assert_array_equal(frames.sequences, [OPENFACE_VALUES[:2], OPENFACE_VALUES[2:]])
    assert [len(frames) for frames in read_frames(FrameTable("face", time_column=None), **rows)[0].sequences] == [4, 4]

    assert "no frame from 7 to 8 s" in read_frames(FrameTable("face"), **rows | {"start": 7, "end": 8})[1][0].message
    Path("a.csv").write_text("frame,a\n1,2\n")
    assert "has no time column" in read_frames(FrameTable("face"), **rows)[1][0].message
    Path("a.csv").write_text("time,a\n0,2\n40,3\n80,4\n")
    assert "may not be in seconds" in read_frames(FrameTable("face"), **rows)[1][0].message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "a.csv cannot be opened"),
        (OPENFACE.replace("3.0", "high"), "a.csv, row 4: 'high' in column 'AU01_r' is not a number"),
        (OPENFACE.replace("3.0", "1e39"), "a.csv, row 4: '1e39' in column 'AU01_r' is infinite"),
        (OPENFACE.replace("3.0", "-999"), "a.csv, row 4: -999 in column 'AU01_r' looks like a code"),
        (OPENFACE[:-16], "a.csv, row 5: 7 cells, but the header has 10"),
        (OPENFACE.replace("4, 0", "3, 1"), "a.csv, row 5 repeats frame 3"),
        (OPENFACE.partition("\n")[0], "a.csv has no frame with a value"),
        ("0.1,2e-3\n0.3,0.4\n", "a.csv has no header row"),
        ("frame,timestamp\n1,0\n", "a.csv has no feature columns"),
    ],
)
def test_bad_file_is_a_skippable_issue_of_its_row(content, expected):
    _, (issue,) = read_file("a.csv", content)
    assert expected in issue.message
    assert (issue.row, issue.skippable) == (0, True)


def test_columns_are_aligned_by_name_and_a_deviating_file_is_reported():
    for name, content in {"a": "x\n1\n", "b": "x,y\n1,2\n", "c": "Y,x\n4,3\n", "d": "x,y\n5,6\n"}.items():
        Path(f"{name}.csv").write_text(content)
    frames, (issue,) = read_frames(FrameTable("face"), id=list("abcd"), face=[f"{name}.csv" for name in "abcd"])
    assert "a.csv lacks the columns 'y'" in issue.message
    assert [sequence.tolist() for sequence in frames.sequences] == [[], [[1, 2]], [[3, 4]], [[5, 6]]]


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([".csv", ".parquet"]))
def test_long_table_in_any_order_gives_each_row_its_frames(tmp_path_factory, seed, suffix):
    rows = make_rows(5, seed=seed)
    table = make_long_table(rows)
    path = tmp_path_factory.mktemp("frames") / f"table{suffix}"
    shuffled = table.sample(frac=1, random_state=seed)
    (shuffled.to_csv if suffix == ".csv" else shuffled.to_parquet)(path, index=False)
    ids = ["u003", "absent", "u001"]
    frames, issues = read_frames(FrameTable(path=path, missing_rows="fill"), id=ids)
    assert not issues
    for row_id, sequence in zip(ids, frames.sequences, strict=True):
        assert_allclose(sequence, table.loc[table["id"] == row_id, ["smile", "frown"]], rtol=1e-6)


def test_frames_follow_the_rows_of_several_corpora_after_skipping():
    first, second = write_row_files(make_rows(30)), write_row_files(make_rows(30, seed=1), "other")
    Path(first["face"][4]).write_text("damaged")
    for path in second["face"]:
        pd.read_csv(path).iloc[:, ::-1].to_csv(path, index=False)
    manifests = {"first": first, "second": second, "audio_only": make_rows(30, seed=2).assign(face="")}
    features = {"face": FrameTable("face", columns=["smile", "fr*"], missing_rows="fill")}
    corpus = AffectData(manifests, ["emotion"], features, skip_bad_rows=True).validate_corpus().corpus
    expected = np.r_[first["a"].drop(4), second["a"]]
    assert_allclose([frames[:, 0].mean() for frames in corpus.inputs.frames["face"][:59]], expected, atol=1e-5)
    assert_allclose(corpus.inputs.tables["face"]["smile_mean"], np.r_[expected, [np.nan] * 30], atol=1e-5)
    assert [frames.shape for frames in corpus.inputs.frames["face"][59:]] == [(0, 2)] * 30


def test_order_of_the_frames_is_part_of_the_data_fingerprint():
    rows, fingerprints = make_rows(22), set()
    table = make_long_table(rows).round()  # The pooled values of integers are exact in any order.
    for frames in (table, table.assign(frame=-table["frame"])):
        frames.to_csv("frames.csv", index=False)
        store = AffectData(rows, ["valence"], {"face": FrameTable(path="frames.csv")}).extract_features()
        fingerprints.add(store.validated_corpus.compute_fingerprint())
    assert len(fingerprints) == 2


def test_check_rejects_a_target_among_the_columns(project, capsys):
    make_long_table(project.rows).to_csv("frames.csv", index=False)
    project.data["features"] = {"face": make_component("FrameTable", path="frames.csv", columns=["smile", "valence"])}
    assert "would read the label 'valence' in its frames" in project.get_error(capsys, command="check")


def test_exactly_one_source_is_required():
    with pytest.raises(InputError, match="exactly one of input"):
        FrameTable()


@pytest.mark.slow
def test_row_files_train_with_augmented_copies_and_predict(project):
    project.add_audio()
    project.rows = write_row_files(project.rows)
    features = {
        "face": make_component("FrameTable", input="face"),
        "loud": make_component("custom_components.Loudness"),
    }
    project.data |= {"features": features, "augment": {"copies": 1}} | RAW_AUDIO
    run = project.fit("run", "--trainer.max_epochs", 15)
    assert run.get_score("pearson") > 0.8

    predictor = Predictor(run.checkpoint, trust=True)
    rows = project.rows.drop(columns="valence")[:5]
    expected = predictor.predict(rows)["valence"]
    pd.read_csv(rows["face"][0]).assign(extra=7).iloc[::-1, ::-1].to_csv(rows["face"][0], index=False)
    Path(rows["face"][4]).unlink()
    predicted = predictor.predict(rows)
    assert_allclose(predicted["valence"][:4], expected[:4], rtol=1e-5)
    assert "u004.csv cannot be opened" in predicted["error"][4]
    with pytest.raises(InputError, match="needs files of frames as 'face'"):
        predictor.predict(rows.drop(columns="face"))


@pytest.mark.slow
def test_export_reads_only_the_long_table_that_its_user_passes(project, tmp_path):
    make_long_table(project.rows).to_csv("frames.csv", index=False)
    project.data["features"] = {"face": make_component("FrameTable", path="frames.csv")}
    run = project.fit()
    expected = Predictor(run.checkpoint).predict("manifest.csv")
    main(["export", "--ckpt_path", str(run.checkpoint), "--out", "export"])
    for path in Path("export").glob("*.json"):
        assert str(tmp_path) not in json.dumps(json.loads(path.read_text()))
    assert "--file face=PATH" in Path("export/README.md").read_text()
    with pytest.raises(InputError, match="--file face=PATH"):
        Predictor("export").predict("manifest.csv")
    predicted = Predictor("export").predict("manifest.csv", files={"face": shutil.move("frames.csv", "new.csv")})
    assert_allclose(predicted["valence"], expected["valence"], rtol=1e-5)
