"""The results of the endpoints, compared with those of ``predict`` for the same files."""

import gc
import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import httpx2
import huggingface_hub
import numpy as np
import psutil
import pytest
import soundfile
from browser_recordings import encode_stream
from helpers import ROOT, assign_split, make_component, make_rows
from hub_server import HubServer, compute_sha1
from running_server import create_service, encode_file, format_rttm, run_server, synthesize_call
from tiny_diarization import save_pipeline

from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.inference.server.service import PredictionService
from affectnet.inference.server.whisper_model import DEFAULT_WHISPER_MODEL
from affectnet.inference.speakers.diarization import TELEMETRY_VARIABLE
from affectnet.io.audio.decoding import decode_audio
from affectnet.io.memory_file import InMemoryFile
from affectnet.io.stock_models import ENCODER_FILES, STOCK_MODEL_MEGABYTES, TRANSCRIPTION_FILES, download_stock_model

pytestmark = pytest.mark.slow

WHISPER_COMMIT = compute_sha1(f"{DEFAULT_WHISPER_MODEL}0".encode())


@pytest.fixture(scope="module")
def predictor(tiny_pretrained_directory):
    return Predictor(tiny_pretrained_directory)


@pytest.fixture(scope="module")
def client(predictor, tiny):
    with run_server(create_service(predictor, whisper_model=tiny("transcriber"))) as client:
        yield client


@pytest.fixture(autouse=True)
def write_call(isolate_environment):
    Path("call.wav").write_bytes(encode_file(synthesize_call()))
    Path("call.rttm").write_bytes(format_rttm(["=ann", "bo"]))


def post_file(client, name, route="/predict", **fields):
    """Upload the file ``name``. A field whose value is a ``Path`` is uploaded too."""
    paths = {"audio": Path(name)} | {key: value for key, value in fields.items() if isinstance(value, Path)}
    files = {key: (path.name, path.read_bytes()) for key, path in paths.items()}
    return client.post(route, files=files, data={key: value for key, value in fields.items() if key not in files})


def assert_rows_match(response, table):
    assert response.status_code == 200, response.text
    rows = json.loads(response.text, parse_constant=pytest.fail)
    assert list(rows[0]) == list(table.columns)
    assert rows == [pytest.approx(row, abs=1e-9) for row in json.loads(table.to_json(orient="records"))]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"whole": True, "channel": 2},
        {"window": 2, "hop": 1.5},
        {"speakers": "channels", "center": "speaker"},
        {"speakers": Path("call.rttm")},
    ],
    ids=str,
)
def test_rows_equal_those_of_predict(client, predictor, fields):
    assert_rows_match(post_file(client, "call.wav", **fields), predictor.predict("call.wav", **fields))


def test_transcribe_uses_the_server_model(client, predictor, tiny):
    expected = predictor.predict("call.wav", transcribe=tiny("transcriber"))
    assert "text" in expected
    assert_rows_match(post_file(client, "call.wav", transcribe="true"), expected)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_documented_curl_command_gets_rows(client):
    command = re.search(r"\$ (curl .*)", (ROOT / "docs/how-to/serve.md").read_text())[1]
    arguments = shlex.split(command.replace("http://127.0.0.1:8000/", str(client.base_url)))
    rows = json.loads(subprocess.check_output([*arguments, "--silent", "--noproxy", "*"]))
    assert [row["speaker"] for row in rows] == ["channel_1", "channel_2"] * 2


@pytest.mark.filterwarnings(r"ignore:\s*torchcodec is not installed correctly")
def test_auto_speakers_need_the_server_pipeline(client, predictor, tmp_path_factory, monkeypatch):
    monkeypatch.setenv(TELEMETRY_VARIABLE, "false")
    response = post_file(client, "call.wav", speakers="auto")
    assert response.status_code == 400 and "--diarization_model" in response.json()["error"]
    pipeline = str(save_pipeline(tmp_path_factory.mktemp("pipeline")))
    expected = predictor.predict("call.wav", speakers="auto", diarization_model=pipeline)
    with run_server(create_service(predictor, diarization_model=pipeline)) as diarizing_client:
        assert_rows_match(post_file(diarizing_client, "call.wav", speakers="auto"), expected)


def test_uploads_are_freed_without_garbage_collection(predictor):
    gc.collect()
    gc.disable()
    try:
        with run_server(create_service(predictor)) as client:
            for route in ("/predict", "/analyze"):
                post_file(client, "call.wav", route)
                assert "`hop` must be" in post_file(client, "call.wav", route, window=1, hop=2).text
                assert post_file(client, "call.rttm", route).status_code == 422
        assert not [item for item in gc.get_objects() if type(item) is InMemoryFile]
    finally:
        gc.enable()


def test_silent_recording_has_a_row_with_nulls(client):
    soundfile.write("silence.wav", np.zeros(16_000), 16_000)
    (row,) = post_file(client, "silence.wav").json()
    assert (row["id"], row["emotion"], row["emotion_prob_anger"]) == ("silence.wav", None, None)
    assert "no speech" in row["error"]


def test_eight_concurrent_clients_get_their_own_rows(client, predictor):
    names = [f"{seed}.{suffix}" for seed, suffix in enumerate(["webm", "mp4"] * 4)]
    for seed, name in enumerate(names):
        Path(name).write_bytes(encode_stream(np.repeat(synthesize_speech(1.5, seed), 3), name[2:]))
    tables = [predictor.predict(name) for name in names]
    assert len({table["emotion_prob_anger"].dropna().item() for table in tables}) == 8
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda name: post_file(client, name), names * 2))
    for response, table in zip(responses, tables * 2, strict=True):
        assert_rows_match(response, table)


def test_downloads_equal_the_files_of_the_predict_command(client, tiny_pretrained):
    outputs = ["--out=out.csv", "--timeline", "out.TextGrid", "out.vtt"]
    main(["predict", "--input=call.wav", "--speakers=call.rttm", *outputs])
    last_line = post_file(client, "call.wav", "/analyze", speakers=Path("call.rttm")).text.splitlines()[-1]
    result = json.loads(last_line)["result"]
    expected = {path.suffix: path.read_text() for path in Path().glob("out.*")}
    expected[".csv"] = expected[".csv"].replace(str(Path("call.wav").absolute()), "call.wav")
    assert result["files"] == expected and len(expected) == 3
    assert ",'=ann," in result["files"][".csv"]
    assert [(row["speaker"], row["speaking_seconds"]) for row in result["summary"]] == [("=ann", 4), ("bo", 4)]


def test_playback_file_has_the_decoded_samples(client):
    soundfile.write("call.aiff", np.repeat(synthesize_call(), 2, axis=0), 32_000)
    samples, sample_rate = soundfile.read(BytesIO(post_file(client, "call.aiff", "/decode").content))
    assert sample_rate == 16_000
    np.testing.assert_allclose(samples, decode_audio(Path("call.aiff")), atol=1e-4)
    channels, _ = soundfile.read(BytesIO(post_file(client, "call.wav", "/decode", speakers="channels").content))
    np.testing.assert_allclose(channels, synthesize_call(), atol=1e-4)


def test_requests_leave_no_file_and_reveal_no_temporary_path(predictor, tmp_path, monkeypatch):
    def list_open_paths():
        return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(directory))]

    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    soundfile.write("call.wav", synthesize_call(), 16_000, "FLOAT")  # An upload of over 1 MB is spooled to disk.
    Path("invalid.rttm").write_text("SPEAKER call 1 early late")
    Path("late.rttm").write_text("SPEAKER call 1 500 2 <NA> <NA> ann <NA> <NA>")
    with run_server(create_service(predictor)) as client:
        for route in ("/predict", "/analyze", "/decode"):
            assert post_file(client, "call.wav", route).status_code == 200
        for name, status in (("invalid.rttm", 400), ("late.rttm", 200)):
            response = post_file(client, "call.wav", speakers=Path(name))
            assert response.status_code == status
            assert "speakers.rttm" in response.text and str(directory) not in response.text
    assert not list(directory.iterdir()) and not list_open_paths()


def test_text_model_of_two_targets_is_served_by_transcription(project, tiny):
    project.rows = assign_split(make_rows(44), dev=False)
    features = {"words": make_component("TextEncoder", model=tiny("bert"))}
    project.data |= {"targets": ["emotion", "valence"], "folds": 2, "features": features}
    predictor = Predictor(project.fit().checkpoint)
    with run_server(create_service(predictor, whisper_model=tiny("transcriber"))) as client:
        assert_rows_match(post_file(client, "call.wav"), predictor.predict("call.wav", transcribe=tiny("transcriber")))
        info = client.get("/info").json()
    assert [target["name"] for target in info["targets"]] == ["emotion", "valence"]
    assert (info["always_transcribes"], info["transcript_columns"]) == (True, ["text"])


def test_model_of_manifest_columns_is_rejected_at_startup(project):
    with pytest.raises(InputError, match=r"(?s)cannot be served.*needs numbers as 'a'"):
        create_service(Predictor(project.fit().checkpoint))


@pytest.fixture
def whisper_hub(tiny, tmp_path, monkeypatch):
    """A hub with a tiny substitute for the default Whisper model, whose commit is a stock one."""
    directory = shutil.copytree(tiny("transcriber"), tmp_path / "whisper")
    for name in TRANSCRIPTION_FILES:  # transformers no longer saves the files of its slow tokenizers.
        if not (directory / name).exists():
            (directory / name).write_text("{}" if name.endswith(".json") else "")
    monkeypatch.setitem(STOCK_MODEL_MEGABYTES, (DEFAULT_WHISPER_MODEL, WHISPER_COMMIT), 1)
    with HubServer(monkeypatch, tmp_path / "downloads") as hub:
        hub.repositories[DEFAULT_WHISPER_MODEL] = directory
        yield hub


def assert_transcribes_offline(service, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # As in HttpServer.serve_offline.
    with run_server(service) as client:
        assert "text" in post_file(client, "call.wav", transcribe="true").json()[0]


def test_default_whisper_is_offered_only_if_its_weights_are_cached(predictor, whisper_hub):
    with run_server(PredictionService(predictor, is_ready_model=True)) as client:
        response = post_file(client, "call.wav", transcribe="true")
    assert (response.status_code, whisper_hub.requests) == (400, [])
    assert "--transcribe" in response.json()["error"]


@pytest.mark.parametrize("is_ready_model", [False, True])
def test_startup_after_download_of_encoder_makes_no_request(predictor, whisper_hub, monkeypatch, is_ready_model):
    download_stock_model(DEFAULT_WHISPER_MODEL, WHISPER_COMMIT)
    whisper_hub.stop_responding()
    assert_transcribes_offline(PredictionService(predictor, is_ready_model), monkeypatch)
    assert whisper_hub.requests == []


def test_missing_tokenizer_is_downloaded_only_for_ready_model(predictor, whisper_hub, monkeypatch):
    for name in ENCODER_FILES:
        huggingface_hub.hf_hub_download(DEFAULT_WHISPER_MODEL, name, revision=WHISPER_COMMIT)
    whisper_hub.pop_downloaded_files()
    assert not PredictionService(predictor).describe_model()["can_transcribe"] and whisper_hub.requests == []
    service = PredictionService(predictor, is_ready_model=True)
    assert {"tokenizer.json"} <= set(whisper_hub.pop_downloaded_files()) <= set(TRANSCRIPTION_FILES)
    assert_transcribes_offline(service, monkeypatch)


def test_command_serves_on_loopback_and_stops_on_sigterm(tiny_pretrained_directory, predictor, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "downloads")
    command = [sys.executable, ROOT / "train.py", "serve", "--port=0", f"--ckpt_path={tiny_pretrained_directory}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert url.startswith("http://127.0.0.1:")
            with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
                assert_rows_match(post_file(client, "call.wav"), predictor.predict("call.wav"))
        finally:
            process.send_signal(signal.SIGTERM)
        stderr = process.stderr.read()
    assert process.returncode == 0 and "Traceback" not in stderr


def test_command_defaults_to_the_ready_model_and_disables_downloads(tiny_pretrained, monkeypatch, tmp_path):
    observations = []

    def record_state(server, sockets):
        observations.append(
            (sockets[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY), huggingface_hub.is_offline_mode())
        )

    monkeypatch.setattr("uvicorn.Server.run", record_state)
    monkeypatch.setattr(sys, "path", sys.path[:])
    with HubServer(monkeypatch, tmp_path / "downloads"):
        main(["serve", "--port=0"])
        assert observations == [(1, True)] and not huggingface_hub.is_offline_mode()
