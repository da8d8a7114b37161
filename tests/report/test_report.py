"""The HTML report and its exported tables and figures."""

import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import assign_split, compute_reference_ccc, make_component, select_rows

from affectnet.cli import main

# Syntax of spreadsheets, HTML, LaTeX and Jinja.
MARKUP_TEXT = r"=<script>document.title='ran'</script> $\input{x}$ & 5% {{7*7}}"


class ParsedPage(HTMLParser):
    """The text, tag names and URLs of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.urls = "", set(), []
        self.feed(Path(path).read_text("utf-8"))

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in {"src", "href"}]


def parse_report(run):
    return ParsedPage(run.directory / "report.html")


@pytest.fixture
def project(project):
    project.report = "true"
    project.rows = assign_split(project.rows, dev=False).assign(gender=np.resize(["f", "m"], 121))
    return project


@pytest.fixture
def run_with_markup(project):
    """A fit in which a class label and all transcripts are ``MARKUP_TEXT``."""
    project.rows = project.rows.assign(text=MARKUP_TEXT, emotion=project.rows["emotion"].replace("joy", MARKUP_TEXT))
    project.data["targets"] = ["emotion"]
    return project.fit()


def test_ablation_report_has_summary_and_correct_tables(project):
    project.data["raters"] = {"valence": ["first", "second"]}
    project.rows = project.rows.assign(first=project.rows["valence"] + 1, second=project.rows["valence"] / 2)
    project.data["features"] = {name: make_component("Columns", names=[name]) for name in "abc"}
    run = project.run("ablate", "run")
    page = parse_report(run)
    result = select_rows(run.read_statistics("result"), metric="ccc").iloc[0]
    summary = page.text[: page.text.index("Contributions to test")]
    model_name = result["features"].replace("+", " + ")
    assert f"{model_name}, selected on validation, reaches a test CCC of {result['value']:.3f}" in summary
    assert all(url.startswith(("data:", "#")) for url in page.urls)
    for title in ("Interactions", "Feature combinations", "Learning curves", "Against each rater", "By gender"):
        assert title in page.text
    assert run.provenance["speakers"] in page.text

    Path("manifest.csv").unlink()
    main(["report", "run", "--by", "Gender", "--transcripts"])
    rows = select_rows(run.predictions, features=result["features"], split="test", fold="all").merge(project.rows)
    expected_scores = [
        compute_reference_ccc(group["truth"], group["prediction"]) for _, group in rows.groupby("gender")
    ]
    np.testing.assert_allclose(pd.read_csv("report_files/1-valence-by-gender.csv")["CCC"], expected_scores)
    worst_row = rows.loc[(rows["truth"] - rows["prediction"]).abs().idxmax()]
    worst_errors = pd.read_csv("report_files/1-valence-worst-errors.csv")
    assert worst_errors.loc[0, ["id", "text"]].tolist() == [worst_row["id"], worst_row["text"]]
    ranking = select_rows(run.read_statistics("summary"), metric="ccc")["features"]
    best_combinations = pd.read_csv("report_files/1-valence-best-feature-combinations.csv")
    assert set(best_combinations["features"]) == {*ranking[:3], *"abc"}
    assert Path("report_files/1-valence-feature-combinations.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_report_compares_a_layer_study_and_a_fit(project, tiny):
    project.rows = project.rows.drop(columns="split")
    project.data |= {"targets": ["emotion"], "features": {"words": make_component("TextEncoder", model=tiny("bert"))}}
    assert "Best layers" in parse_report(project.run("layers", "layers")).text
    fit_text = parse_report(project.fit("fit")).text
    for phrase in ("Confusion matrix", "Layer weights", "Learning curves", "temperature"):
        assert phrase in fit_text
    main(["report", "layers", "fit", "--out", "both.html"])
    main(["compare", "layers", "fit", "--out", "pairs.csv"])
    reported = pd.read_csv("both_files/1-all-runs-paired-differences.csv")
    assert reported["difference"].item() == pytest.approx(pd.read_csv("pairs.csv")["difference"].item())


@pytest.mark.slow
def test_user_text_is_escaped_in_every_format(run_with_markup):
    page = parse_report(run_with_markup)
    assert MARKUP_TEXT in page.text.partition("Methods")[0]
    assert MARKUP_TEXT in page.text.partition("Methods")[2]
    assert "script" not in page.tags
    main(["report", "run", "--transcripts"])
    stem = "report_files/1-emotion-worst-errors"
    assert set(pd.read_csv(f"{stem}.csv")["text"]) == {f"'{MARKUP_TEXT}"}
    assert r"\$\textbackslash{}input\{x\}\$ \& 5\%" in Path(f"{stem}.tex").read_text()
    svg_root = ElementTree.parse("report_files/1-emotion-confusion-matrix.svg").getroot()
    assert MARKUP_TEXT in "".join(svg_root.itertext())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_browser_loads_every_figure_and_runs_no_user_script(run_with_markup, tmp_path):
    # The report's policy blocks all scripts, so the images are counted in a copy without it.
    html = (run_with_markup.directory / "report.html").read_text("utf-8").replace("Content-Security-Policy", "none")
    count_script = "document.title += ' shows ' + [...document.images].filter(image => image.naturalWidth).length"
    (tmp_path / "page.html").write_text(f"{html}<script>onload = () => {count_script}</script>", "utf-8")
    flags = ["--headless", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags.append(f"--user-data-dir={tmp_path}")
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, "--dump-dom", "page.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert html.count("<img") >= 3
    assert f"<title>run · affectnet shows {html.count('<img')}</title>" in dom


def test_report_does_not_overwrite_an_unrelated_file(capsys):
    Path("report.html").write_text("unrelated")
    with pytest.raises(SystemExit):
        main(["report", "run"])
    error = capsys.readouterr().err
    assert "report.html" in error and "--out" in error
    assert Path("report.html").read_text() == "unrelated"


@pytest.mark.slow
def test_explain_test_and_resumed_fit_write_reports(project):
    main(project.write_arguments("explain", "--out", "explained"))
    main(["report", "explained"])
    explain_text = ParsedPage("report.html").text
    assert "Largest coefficients" in explain_text
    assert "Rules" in explain_text
    checkpoint = project.fit().checkpoint
    resumed = project.fit("run", "--ckpt_path", checkpoint, "--trainer.max_epochs=6")
    assert resumed.provenance["logs"] == ["version_0", "version_1"]
    tested = project.run("test", "tested", "--ckpt_path", checkpoint)
    assert "A stored checkpoint was evaluated" in parse_report(tested).text


@pytest.mark.slow
def test_transcripts_are_quoted_only_on_request(project, tiny):
    sentences = np.resize(["good day", "bad day", "very bad"], 121)
    project.rows = project.rows.assign(text=sentences, comment=np.char.add("It was a ", sentences), asr=sentences)
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"), input="asr")
    run = project.fit()
    main(["report", "run", "--out", "default.html"])
    for path in (run.directory / "report.html", Path("default.html"), *Path("default_files").glob("*.csv")):
        assert not any(sentence in path.read_text() for sentence in sentences[:3])
    main(["report", "run", "--transcripts"])
    assert "good day" in Path("report.html").read_text()


@pytest.mark.slow
def test_summary_suggests_mse_only_if_ccc_loss_makes_rmse_worse_than_chance(project):
    assert "loss: mse" not in parse_report(project.fit("informative", "--trainer.max_epochs", 15)).text
    del project.data["features"]["ab"]
    run = project.fit("noise")
    rmse = select_rows(run.read_statistics("result"), metric="rmse").iloc[0]
    text = parse_report(run).text
    assert f"{rmse['value']:.3f} is worse than the {rmse['baseline']:.3f}" in text
    assert "loss: mse" in text
    assert "loss: mse" not in parse_report(project.fit("mse", "--model.loss", "mse")).text
