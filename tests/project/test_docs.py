"""Run every command, config and program in the manual, with small stand-ins for the corpora and the models."""

import json
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import yaml
from conversations import write_conversation
from helpers import ROOT, make_component, make_tone, read_doc_blocks
from word_list_files import write_presets

from affectnet.cli import main

# test_papers.py, test_devices.py and test_iemocap.py run the examples of these pages.
PAGES_TESTED_ELSEWHERE = {"finnaffect", "meld", "distributed", "public-corpora"}
TRAINING_COMMANDS = {"fit", "ablate", "layers", "explain", "transfer", "sweep"}
QUICK_OPTIONS = ["--trainer.max_epochs", "1", "--data.seeds", "1", "--data.folds", "2", "--report", "false"]


def list_pages():
    navigation = re.findall(r"^ +- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    return ["README.md", *(f"docs/{page}" for page in navigation if Path(page).stem not in PAGES_TESTED_ELSEWHERE)]


def write_example_files(project):
    """Write the manifests, lexicons and recordings that the pages refer to."""
    project.add_audio()
    rows = project.rows[:33].assign(gender=["f", "m", "f"] * 11, liking=range(33), cluster=[1, 2, 3] * 11)
    rows["emotion"] = ["anger", "joy", "neutral"] * 11
    rows[["votes_anger", "votes_fear", "votes_neutral"]] = np.tile(1 + 3 * np.eye(3, dtype=int), (11, 1))
    rater_columns = {f"valence_a{rater}": rows["valence"] + rater for rater in (1, 2, 3)}
    face_paths = [f"{row_id}-face.csv" for row_id in rows["id"]]
    for path, frames in zip(face_paths, np.random.default_rng(0).random((len(rows), 5, 2)), strict=True):
        pd.DataFrame(frames, columns=["AU01_r", "pose_Rx"]).to_csv(path, index_label="frame")
    rows.assign(**rater_columns, openface=face_paths).to_csv("corpus.csv", index=False)
    rows.rename(columns={"audio": "file", "speaker": "participant", "text": "transcript"}).to_excel("utterances.xlsx")
    rows.assign(dialogue=rows["speaker"]).to_csv("calls.csv", index=False)
    rows[["id", "emotion"]].assign(rater="ann").to_csv("ratings.csv", index=False)

    others = project.rows[33:].assign(emotion=["angry", "happy", "neutral", "sad"] * 22, gender=["f"] * 44 + ["m"] * 44)
    others["speaker"] = others.index // 4
    for index, corpus in enumerate(("emodb", "nemo", "ased", "urdu")):
        others[others["speaker"] % 4 == index].to_csv(f"{corpus}.csv", index=False)
    field = others.rename(columns={"audio": "file", "speaker": "participant"})
    field.assign(pleasure=1 + field.pop("valence") / 25).to_csv("field.csv", index=False)

    pd.DataFrame({"Word": ["good", "bad"], "valence": [1, -1], "arousal": [0.5, 0.2]}).to_csv("norms.csv")
    write_presets(Path())
    Path("recordings").mkdir()
    for path in ("recordings/new.wav", "a.wav", "b.mp3"):
        soundfile.write(path, make_tone(), 16_000)
    write_conversation("call")
    main(["init", "."])
    demo = pd.read_csv("configs/demo/manifest.csv")
    demo.groupby("speaker").head(4).assign(gender=["f", "m"] * 30).to_csv("configs/demo/manifest.csv", index=False)


@pytest.fixture
def substitute_models(tiny, spacy_model, chat):
    """Return a function that replaces the models and endpoints in an example by small local ones."""
    speech_encoder = "SpeechEncoder, init_args: {model: "
    replacements = {
        "FacebookAI/roberta-base": tiny("bert"),
        speech_encoder + "openai/whisper-small": speech_encoder + tiny("whisper"),
        "openai/whisper-base": tiny("whisper"),
        "Whisper, init_args: {model: openai/whisper-small": "Whisper, init_args: {model: openai/whisper-tiny",
        "{class_path: Whisper}": "{class_path: Whisper, init_args: {model: openai/whisper-tiny}}",
        "--transcribe": "--transcribe openai/whisper-tiny",
        "affectnet serve": "affectnet serve --port 0",
        "en_core_web_sm": spacy_model,
        "https://api.openai.com/v1": chat.url,
        "SmolLM2-135M-Instruct,": "SmolLM2-135M-Instruct, max_tokens: 1, on_failure: keep,",
    }
    if not find_spec("onnxruntime"):
        replacements[" --onnx"] = ""
    pattern = "|".join(map(re.escape, replacements))
    return lambda text: re.sub(pattern, lambda match: replacements[match[0]], text)


def run_config_fragment(text):
    """Merge a config fragment into a minimal config, and run the command that it is meant for."""
    Path("fragment.yaml").write_text(text)
    config = yaml.safe_load(text)
    if set(config["data"]) == {"derive"}:
        main(["extract", "--data.manifest", "corpus.csv", "--config", "fragment.yaml"])
        return
    data = {
        "manifest": "corpus.csv",
        "targets": config["data"].get("targets", ["valence"]),
        "features": {"loud": make_component("custom_components.Loudness")},
    }
    Path("base.yaml").write_text(yaml.safe_dump({"data": data}))
    command = "sweep" if "vary" in config.get("study", {}) else "ablate" if "study" in config else "fit"
    main([command, "--config", "base.yaml", "--config", "fragment.yaml", *QUICK_OPTIONS])


def run_shell_line(line):
    """Run an affectnet command. Any other line must be one that CI runs."""
    match = re.search(r"(?:affectnet|train\.py) (.*)", line)
    if not match:
        assert line in (ROOT / ".ci/run").read_text()
        return
    command, *options = shlex.split(match[1])
    main([command, *(QUICK_OPTIONS if command in TRAINING_COMMANDS else []), *options])


@pytest.mark.slow
def test_all_examples_run(project, substitute_models, tiny_pretrained, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # serve loads its model, and returns.
    write_example_files(project)
    for page in list_pages():
        namespace = {}
        for language, source in read_doc_blocks(page):
            print(f"{page}:\n{source}")
            text = substitute_models(source)
            if file_comment := re.match(r"# (\w+\.(?:py|yaml))\n", text):
                Path(file_comment[1]).write_text(text)
            elif language == "yaml":
                run_config_fragment(text)
            elif language == "python":
                exec(text, namespace)
            else:
                for line in text.replace("\\\n", "").splitlines():
                    run_shell_line(line)
    assert np.isfinite(pd.read_csv("new.csv")["valence"]).all()
    assert len(pd.read_csv("words/derived.csv")) == 33


@pytest.mark.slow
def test_search_index_has_field_terms_and_generated_reference(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"], cwd=ROOT, check=True)
    sections = json.loads(Path("site/search/search_index.json").read_text())["docs"]

    def find_pages(term):
        matches = (section for section in sections if term in f"{section['title']} {section['text']}".lower())
        return {section["location"].partition(".")[0] for section in matches}

    assert "how-to/cross-corpus" in find_pages("cross-corpus")
    assert "explanation/splits" in find_pages("loso")
    assert "how-to/reports" in find_pages("fairness")
    assert "how-to/studies" in find_pages("feature importance")
    assert {"how-to/training", "reference/configuration"} <= find_pages("optimizer")
    assert "reference/extractors" in find_pages("half_lives")
    assert "reference/commands" in find_pages("--no-twins")


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_resolve(page):
    """MkDocs checks the links within docs/."""
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text())
    assert links
    for path, anchor in links:
        target = ROOT / (path or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
