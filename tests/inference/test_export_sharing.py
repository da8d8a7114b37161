"""Model cards with markup in users' text, incomplete uploads to the Hub, and killed exports."""

import os
import shutil
import signal
from html.parser import HTMLParser
from pathlib import Path

import pytest
from filelock import FileLock
from forked_commands import FORKSERVER_CONTEXT
from helpers import make_component
from hub_server import HubServer
from huggingface_hub import ModelCard
from hypothesis import given, strategies
from markdown_it import MarkdownIt

import affectnet
from affectnet import InputError, Predictor
from affectnet.inference.export import exporter
from affectnet.inference.export.model_card import escape_markdown, format_code

REPOSITORY = "someone/emotions"
MARKUP_FRAGMENTS = [*"<>&*_`[]()!|\\~# \na", "<b>", "&amp;", "<http://a.b>"]


class RenderedMarkdown(HTMLParser):
    """The HTML tags and the visible text that a Markdown string renders as."""

    def __init__(self, markdown):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@given(strategies.lists(strategies.sampled_from(MARKUP_FRAGMENTS)).map("".join))
def test_escaped_text_renders_literally(text):
    for markdown in (escape_markdown(text), format_code(f"a{text}a")):
        assert RenderedMarkdown(f"x {markdown} x").tags <= {"p", "code"}
    assert RenderedMarkdown(f"x {escape_markdown(text)} x").text.split() == ["x", *text.split(), "x"]


def test_model_card_renders_labels_and_names_as_text(project):
    labels = {"joy": "<img src=x onerror=alert(1)>", "anger": "[link](http://example.org)", "sadness": "*a* | {{ b }}"}
    target, column = "mood<script>", "`<iframe>"
    project.rows = project.rows.rename(columns={"emotion": target, "a": column}).replace({target: labels})
    project.data |= {"targets": [target], "features": {"ab": make_component("Columns", names=[column, "b"])}}
    card = ModelCard.load(affectnet.export(project.fit().checkpoint, "export") / "README.md")
    assert card.data.to_dict() == {"library_name": "affectnet", "tags": ["emotion-recognition"]}
    rendered = RenderedMarkdown(card.text)
    assert not rendered.tags & {"img", "a", "script", "iframe"}
    assert [text for text in (*labels.values(), target, column) if text not in rendered.text] == []


@pytest.mark.parametrize("uploaded_files", [[], ["affectnet.json"]], ids=["empty", "index_only"])
@pytest.mark.slow
def test_hub_export_loads_after_upload_completes(project, monkeypatch, tmp_path, uploaded_files):
    directory = affectnet.export(project.fit().checkpoint, "export")
    Path("repository").mkdir()
    for file_name in uploaded_files:
        shutil.copy(directory / file_name, "repository")
    with HubServer(monkeypatch, tmp_path / "downloads") as hub:
        hub.repositories[REPOSITORY] = "repository"
        with pytest.raises(InputError, match=REPOSITORY):
            Predictor(REPOSITORY)
        hub.repositories[REPOSITORY] = directory
        hub.push_count += 1
        assert Predictor(REPOSITORY).predict(project.rows).equals(Predictor(directory).predict(project.rows))


def export_until_signal(checkpoint, output_directory, signal_number):
    exporter.write_model_card = lambda *_: os.kill(os.getpid(), signal_number)
    affectnet.export(checkpoint, output_directory, overwrite=True)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("output_name", ["existing", "new"])
@pytest.mark.slow
def test_next_export_removes_staging_directory_of_killed_export(project, tmp_path, output_name, signal_number):
    checkpoint = project.fit().checkpoint
    affectnet.export(checkpoint, "existing")
    arguments = checkpoint, tmp_path / output_name, signal_number
    process = FORKSERVER_CONTEXT.Process(target=export_until_signal, args=arguments)
    process.start()
    process.join(120)
    assert len(list(tmp_path.rglob("*.partial"))) == (signal_number == signal.SIGKILL)
    assert len(Predictor("existing").predict(project.rows)) == len(project.rows)
    affectnet.export(checkpoint, output_name, overwrite=True)
    assert list(tmp_path.rglob("*.partial")) == []


def test_staging_cleanup_skips_running_export_and_restores_user_files(tmp_path):
    running = tmp_path / exporter.STAGING_DIRECTORY_TEMPLATE.format("running")
    abandoned = tmp_path / exporter.STAGING_DIRECTORY_TEMPLATE.format("abandoned")
    (abandoned / "old-models").mkdir(parents=True)
    (abandoned / "old-models/notes.txt").write_text("notes")
    (tmp_path / "unfinished.json").touch()
    with FileLock(running / exporter.LOCK_FILE):
        exporter.remove_abandoned_staging(tmp_path)
    assert running.exists()
    assert not abandoned.exists()
    assert (tmp_path / "models/notes.txt").read_text() == "notes"
