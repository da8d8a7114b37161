"""The page in headless Chromium."""

import csv
import re
import shutil
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import soundfile
import webvtt
from helpers import assign_split, make_component, make_rows
from playwright.sync_api import expect, sync_playwright
from praatio import textgrid
from running_server import TURNS, create_service, format_rttm, run_server, synthesize_call

from affectnet import Predictor
from affectnet.derive import Whisper
from affectnet.derive.whisper.step import Transcript
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.runtime.progress import CancellationError, create_progress_bar

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")]

MARKUP = "<img/src=x><b>bold"
TIMEOUT_MILLISECONDS = 60_000
CHROMIUM_FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
DROP_FILE_SCRIPT = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.getElementById("drop-zone").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Launch Chromium with a microphone that plays synthetic speech."""
    speech_path = tmp_path_factory.mktemp("microphone") / "speech.wav"
    soundfile.write(speech_path, synthesize_speech(10), 16_000)
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={speech_path}"]
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS + flags)


@pytest.fixture(scope="module")
def predictor(tiny_pretrained_directory):
    return Predictor(tiny_pretrained_directory)


@pytest.fixture
def open_page(browser, tiny, monkeypatch):
    """Return a context manager that serves a predictor, and checks the page's requests and errors on exit."""

    def transcribe_to_markup(self, inputs, languages):
        return [Transcript(f"={MARKUP} {len(waveform)}", "en", {"en": 0.0}) for waveform in inputs]

    @contextmanager
    def serve_and_open(predictor, width=1100, **limits):
        service = create_service(predictor, is_ready_model=True, whisper_model=tiny("transcriber"))
        viewport = {"width": width, "height": 900}
        with run_server(service, **limits) as client, browser.new_context(viewport=viewport) as context:
            page, urls, errors = context.new_page(), [], []
            page.set_default_timeout(TIMEOUT_MILLISECONDS)
            page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
            page.on("pageerror", lambda error: errors.append(error.message))
            page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
            page.goto(str(client.base_url))
            expect(page.locator("#limits")).to_contain_text("minutes")
            yield page
            assert urls and all(url.startswith(str(client.base_url)) for url in urls)
            assert [error for error in errors if "status of 4" not in error] == []
            assert page.locator("main img, main b").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= width

    monkeypatch.setattr(Whisper, "transcribe", transcribe_to_markup)
    return serve_and_open


def download_file(page, link_name):
    with page.expect_download() as download_info:
        page.get_by_role("link", name=link_name).click()
    download_info.value.save_as(download_info.value.suggested_filename)
    return Path(download_info.value.suggested_filename)


def assert_utterance_is_shown_and_played(page, table, index):
    row = table.iloc[index]
    expect(page.locator("#utterance-title")).to_have_text(f"Utterance {index + 1} of {len(table)}")
    probabilities = row.filter(like="emotion_prob_")
    expect(page.locator("#scores .percentage")).to_have_text([f"{value:.0%}" for value in probabilities])
    expect(page.locator("#transcript")).to_contain_text(MARKUP)
    expect(page.locator("#play")).to_have_text("Play")
    last_range = "audio => ['start', 'end'].map(bound => audio.played[bound](audio.played.length - 1))"
    start, end = page.locator("#player").evaluate(last_range)
    assert start == pytest.approx(row["start"], abs=0.05) and row["end"] - 0.05 <= end < row["end"] + 1


def test_call_is_shown_played_and_downloaded(open_page, predictor):
    # Chromium cannot decode AIFF.
    soundfile.write("call.aiff", synthesize_call(), 16_000)
    Path("call.rttm").write_bytes(format_rttm([MARKUP, "bo"]))
    table = predictor.predict("call.aiff", speakers="call.rttm")
    with open_page(predictor) as page:
        expect(page.locator("footer")).to_contain_text("acted speech", use_inner_text=True)
        page.get_by_label("Speakers").select_option("rttm")
        page.get_by_label("RTTM file", exact=True).set_input_files("call.rttm")
        with page.expect_file_chooser() as chooser_info:
            page.get_by_role("button", name="Choose a file").click()
        chooser_info.value.set_files("call.aiff")

        expect(page.locator(".lane-name")).to_have_text([MARKUP, "bo"])
        second_lane = page.get_by_role("group", name="bo", exact=True).get_by_role("button")
        expect(second_lane).to_have_text(table["emotion"][[1, 3]].tolist())
        track, segment = page.locator("#track").bounding_box(), second_lane.first.bounding_box()
        assert (segment["x"] - track["x"]) / track["width"] == pytest.approx(TURNS[1][1] / 14, abs=0.005)
        expect(page.locator("#summary")).to_contain_text("0:04 of speech")

        second_lane.first.click()
        assert_utterance_is_shown_and_played(page, table, 1)
        page.keyboard.press("ArrowRight")
        assert_utterance_is_shown_and_played(page, table, 2)

        page.get_by_label("Transcribe everything").check()
        expect(page.locator("#utterance-title")).to_have_text("Utterance 1 of 4")
        rows = list(csv.DictReader(download_file(page, "CSV").read_text().splitlines()))
        assert [row["emotion"] for row in rows] == table["emotion"].tolist()
        assert rows[0]["text"].startswith(f"'={MARKUP}")
        assert len(webvtt.read(download_file(page, "WebVTT"))) == 4
        assert textgrid.openTextgrid(download_file(page, "TextGrid"), False).maxTimestamp == 14


def test_channel_lanes_are_transcribed_and_zoomed_at_phone_width(open_page, predictor):
    soundfile.write("call.wav", synthesize_call(), 16_000)
    with open_page(predictor, width=360) as page:
        page.get_by_label("Speakers").select_option("channels")
        page.locator("#audio-file").set_input_files("call.wav")
        expect(page.locator(".lane-name")).to_have_text(["Channel 1", "Channel 2"])
        for name in ("Channel 2", "Channel 1"):  # The other channel is silent, and would get no transcript.
            page.get_by_role("group", name=name).get_by_role("button").last.click()
            expect(page.locator("#utterance-time")).to_contain_text(name)
            expect(page.locator("#transcript")).to_contain_text(MARKUP)

        while page.get_by_label("Zoom in").is_enabled():
            page.get_by_label("Zoom in").click()
        last_utterance = page.get_by_role("group", name="Channel 2").get_by_role("button").last
        page.locator(".segment").first.click()
        expect(last_utterance).not_to_be_in_viewport()
        page.keyboard.press("End")
        expect(last_utterance).to_be_in_viewport()
        expect(page.locator("#play")).to_have_text("Play")
        page.set_viewport_size({"width": 320, "height": 900})
        expect(last_utterance).to_be_in_viewport()


def test_bad_files_get_messages_and_microphone_recording_works(open_page, predictor):
    soundfile.write("silence.wav", np.zeros(8000), 16_000)
    soundfile.write("long.flac", np.zeros(70 * 8000), 8000)
    files = {
        f"{MARKUP}.wav": (b"some notes", "bold.wav' cannot be read as a recording"),
        "silence.wav": (Path("silence.wav").read_bytes(), "no prediction for “silence.wav”: no speech"),
        "long.flac": (Path("long.flac").read_bytes(), "longer than the limit of 1 minutes"),
    }
    with open_page(predictor, max_minutes=1, max_megabytes=1) as page:
        for name, (content, message) in files.items():
            page.evaluate(DROP_FILE_SCRIPT, [name, list(content)])
            expect(page.get_by_role("alert")).to_contain_text(message)
        Path(f"{MARKUP.replace('/', ' ')}.wav").write_bytes(bytes(1_100_000))
        page.locator("#audio-file").set_input_files(next(Path().glob("<*.wav")))
        expect(page.get_by_role("alert")).to_contain_text("<b>bold.wav” exceeds the limit of 1 MB")

        page.context.grant_permissions(["microphone"])
        page.get_by_role("button", name="Record").click()
        page.get_by_role("button", name=re.compile(r"Stop \(0:(0[3-9]|[1-5]\d)")).click()
        expect(page.locator("#file-name")).to_have_text("recording.webm")
        expect(page.locator("#scores .percentage")).to_have_count(7)
        expect(page.get_by_role("alert")).to_be_hidden()


def test_ratings_and_several_targets_are_shown(open_page, project, tiny):
    project.rows = assign_split(make_rows(44), dev=False).replace({"emotion": {"joy": MARKUP}})
    features = {"words": make_component("TextEncoder", model=tiny("bert"))}
    project.data |= {"targets": ["emotion", "valence"], "folds": 2, "features": features}
    predictor = Predictor(project.fit().checkpoint)
    soundfile.write("clip.wav", synthesize_speech(2), 16_000)
    row = predictor.predict("clip.wav", transcribe=tiny("transcriber")).iloc[0]
    with open_page(predictor) as page:
        expect(page.get_by_label("Transcribe everything")).to_be_hidden()
        page.locator("#audio-file").set_input_files("clip.wav")
        expect(page.locator("#legend")).to_contain_text(MARKUP)
        expect(page.locator("#transcript")).to_have_text(row["text"])
        expect(page.locator("#scores")).to_contain_text(f"{row['valence_low']:.3g} to {row['valence_high']:.3g}")
        page.get_by_label("Target on the timeline").select_option("valence")
        expect(page.locator(".segment")).to_have_text(f"{row['valence']:.3g}")


def test_progress_is_shown_and_work_can_be_cancelled(open_page, predictor, monkeypatch):
    cancelled = threading.Event()

    def predict_until_cancelled(*_, **__):
        with create_progress_bar("Extracting voice", 8, "row", initial=2) as progress_bar:
            try:
                for _ in range(TIMEOUT_MILLISECONDS // 10):
                    time.sleep(0.01)
                    progress_bar.update(0)
            except CancellationError:
                cancelled.set()
                raise

    soundfile.write("clip.wav", synthesize_speech(2), 16_000)
    with open_page(predictor) as page:
        monkeypatch.setattr(predictor, "predict", predict_until_cancelled)
        page.locator("#audio-file").set_input_files("clip.wav")
        expect(page.locator("#steps")).to_have_text("Analysing the utterances: 25%")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#status")).to_be_hidden()
        assert cancelled.wait(TIMEOUT_MILLISECONDS / 1000)
