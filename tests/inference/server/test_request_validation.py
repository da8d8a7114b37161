"""Rejection of invalid and oversized requests, the queue, progress and cancellation. The model is a mock."""

import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from io import BytesIO

import av
import hypothesis
import numpy as np
import pytest
from browser_recordings import encode_stream
from helpers import make_tone
from hypothesis import strategies
from running_server import encode_file, run_server

from affectnet.cli import main
from affectnet.inference.server import recordings, uploads
from affectnet.inference.server.uploads import read_upload
from affectnet.runtime.progress import CancellationError, create_progress_bar

CLIP = encode_file(make_tone())
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="audio"; filename="a.wav"\r\n\r\n'
TIMEOUT_SECONDS = 30


class MockService:
    """A service whose predictions stay at one of four steps until ``release`` is set."""

    def __init__(self):
        self.started, self.release, self.cancelled = threading.Event(), threading.Event(), threading.Event()

    def describe_model(self):
        return {}

    def predict_rows(self, options):
        with create_progress_bar("Predicting", 4, "row", initial=1, show=False) as progress_bar:
            self.started.set()
            try:
                while not self.release.wait(0.01):
                    progress_bar.update(0)
            except CancellationError:
                self.cancelled.set()
                raise
        return [{"id": read_upload(options.audio).name}]

    analyze_recording = predict_rows


@pytest.fixture(scope="module")
def client():
    service = MockService()
    service.release.set()
    with run_server(service, max_megabytes=0.2, max_minutes=0.5) as client:
        yield client


def post_audio(client, content=CLIP, name="a.wav", route="/predict", headers=None, **fields):
    return client.post(route, files={"audio": (name, content)}, data=fields, headers=headers)


def assert_error(response, status, message):
    assert response.status_code == status
    assert message in response.json()["error"]


def start_upload(client, **headers):
    """Send only the headers of an upload, and return the connection."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=TIMEOUT_SECONDS)
    connection.putrequest("POST", "/predict")
    for name, value in (headers | {"Content-Type": "multipart/form-data; boundary=b"}).items():
        connection.putheader(name.replace("_", "-"), value)
    connection.endheaders()
    return closing(connection)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"speakers": "turns.rttm"}, "channels, auto or an uploaded RTTM file"),
        ({"transcribe": "someone/model"}, "true or false"),
        ({"timeline": "out.vtt"}, "'timeline' is unknown"),
        ({"speaker": "channels"}, "did you mean 'speakers'"),
        ({"center": "corpus"}, "must be speaker"),
        ({"window": "nan"}, "positive number"),
        ({"window": ["1", "2"]}, "must occur once"),
        ({"window": "0.25", "hop": "0.0001"}, "Increase hop"),
        ({"language": "x" * 2000}, "maximum size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_field_is_rejected(client, fields, message):
    assert_error(post_audio(client, **fields), 400, message)


def test_malformed_request_is_rejected(client):
    assert_error(client.post("/predict", content=CLIP), 400, "multipart/form-data")
    assert_error(client.post("/predict", files={"audio": (None, "call.wav")}), 400, "'audio' is missing")
    assert_error(client.post("/predict", files={"audio": CLIP, "window": b"1"}), 400, "must be text")
    assert_error(post_audio(client, route="/predict?window=2"), 400, "form fields")
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert_error(client.post("/predict", content=b"text", headers=headers), 400, "Invalid multipart")
    assert_error(client.get("/predict"), 405, "Not Allowed")


@pytest.mark.parametrize("route", ["/predict", "/analyze", "/decode"])
def test_undecodable_file_gets_a_message_with_its_name(client, route):
    causes = {b"": "empty", b"some notes": "Invalid data", CLIP[:5000]: "truncated"}
    causes[encode_file(np.zeros((100, 9)))] = "9 channels"
    for content, cause in causes.items():
        response = post_audio(client, content, "notes.wav", route)
        assert_error(response, 422, "'notes.wav' cannot be read as a recording")
        assert cause in response.text


@pytest.mark.slow
def test_damaged_uploads_never_cause_a_server_error(client):
    tone = make_tone(rate=48_000)
    contents = [CLIP, encode_file(tone, "FLAC"), encode_file(tone, "MP3"), encode_stream(tone, "webm")]
    contents.append(encode_stream(tone, "mp4"))

    @hypothesis.given(
        strategies.sampled_from(contents), strategies.integers(0, 600), strategies.binary(), strategies.text(min_size=1)
    )
    def post_damaged_file(content, offset, damage, name):
        response = post_audio(client, content[:offset] + damage + content[offset + len(damage) :], name)
        assert response.status_code in {200, 413, 422}

    post_damaged_file()


def test_file_name_loses_its_directories(client):
    assert post_audio(client, name="../calls/päivä 1.wav").json() == [{"id": "päivä 1.wav"}]


def test_oversized_upload_is_rejected_before_it_ends(client):
    with start_upload(client, Content_Length=10**10) as connection:
        response = connection.getresponse()
        assert response.status == 413 and "0.2 MB" in json.load(response)["error"]
    with start_upload(client, Transfer_Encoding="chunked") as connection:
        chunk = PART_HEADER + bytes(250_000)
        connection.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        assert connection.getresponse().status == 413
    assert_error(post_audio(client, bytes(3_000_000)), 413, "0.2 MB")


def test_small_file_of_many_hours_is_rejected_without_decoding(client, monkeypatch):
    monkeypatch.setattr(recordings, "iter_audio_frames", None)
    content = encode_file(np.zeros(5 * 3600 * 10, np.int16), "FLAC", sample_rate=10)
    assert len(content) < 2000
    assert_error(post_audio(client, content, "a.flac"), 413, "0.5 minutes")


def test_duration_limit_is_exact_and_includes_timestamp_gaps(client):
    assert post_audio(client, encode_file(np.zeros(30_000), sample_rate=1000)).status_code == 200
    assert_error(post_audio(client, encode_file(np.zeros(30_100), sample_rate=1000)), 413, "0.5 minutes")
    buffer = BytesIO()
    with av.open(buffer, "w", "matroska") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        for start_seconds in (0, 7200):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), format="s16", layout="mono")
            frame.sample_rate, frame.pts = 8000, start_seconds * 8000
            container.mux(stream.encode(frame))
    assert_error(post_audio(client, buffer.getvalue(), "a.mka"), 413, "0.5 minutes")


def test_stalled_upload_times_out(client, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    with start_upload(client, Content_Length=1000) as connection:
        assert connection.getresponse().status == 408


def test_foreign_host_and_origin_are_rejected(client):
    port = client.base_url.port
    assert_error(client.get("/", headers={"Host": f"example.org:{port}"}), 403, "Host")
    for origin in ("https://example.org", "null", f"http://127.0.0.1:{port + 1}"):
        assert_error(post_audio(client, headers={"Origin": origin}), 403, "Cross-origin")
    headers = {"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}
    assert post_audio(client, headers=headers).status_code == 200


def test_only_the_page_files_are_served(client):
    for path in ("/", "/main.js", "/missing"):
        assert "default-src 'none'" in client.get(path).headers["Content-Security-Policy"]
    assert client.get("/main.js").headers["Content-Type"].startswith("text/javascript")
    for path in ("/app.py", "/static/main.js", "/%2e%2e/app.py", "/main.js/", "/docs"):
        assert_error(client.get(path), 404, "Not Found")


@pytest.mark.slow
def test_queue_is_bounded_and_reports_progress():
    service = MockService()
    with run_server(service, max_requests=2) as client, ThreadPoolExecutor(1) as pool:
        first_response = pool.submit(post_audio, client)
        assert service.started.wait(TIMEOUT_SECONDS)
        with client.stream("POST", "/analyze", files={"audio": ("b.wav", CLIP)}) as response:
            events = map(json.loads, response.iter_lines())
            assert next(events) == {"progress": {"is_queued": True, "steps": []}}
            rejection = post_audio(client)
            assert client.get("/info").json()["max_requests"] == 2
            service.release.set()
            assert list(events)[-1] == {"result": [{"id": "b.wav"}]}
        assert_error(rejection, 429, "busy")
        assert rejection.headers["Retry-After"] and first_response.result().json() == [{"id": "a.wav"}]
        assert post_audio(client).status_code == 200


@pytest.mark.slow
def test_disconnection_cancels_the_running_prediction():
    service = MockService()
    with run_server(service) as client:
        with client.stream("POST", "/analyze", files={"audio": CLIP}) as response:
            steps = next(filter(None, (json.loads(line)["progress"]["steps"] for line in response.iter_lines())))
            assert steps == [{"description": "Predicting", "completed": 1, "total": 4}]
        assert service.cancelled.wait(TIMEOUT_SECONDS)

        service.started.clear()
        service.cancelled.clear()
        body = PART_HEADER + CLIP + b"\r\n--b--\r\n"
        with start_upload(client, Content_Length=len(body)) as connection:
            connection.send(body)
            assert service.started.wait(TIMEOUT_SECONDS)
        assert service.cancelled.wait(TIMEOUT_SECONDS)


@pytest.mark.slow
def test_shutdown_cancels_the_running_prediction():
    service, body = MockService(), PART_HEADER + CLIP + b"\r\n--b--\r\n"
    with run_server(service) as client:
        connection = start_upload(client, Content_Length=len(body)).thing
        connection.send(body)
        assert service.started.wait(TIMEOUT_SECONDS)
    with closing(connection):
        assert connection.getresponse().status == 503
    assert service.cancelled.wait(TIMEOUT_SECONDS)


def test_command_reports_invalid_options_before_loading_the_model(capsys, monkeypatch):
    def get_error(*options):
        with pytest.raises(SystemExit, match="1"):
            main(["serve", "--ckpt_path=missing.ckpt", *options])
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"Port {port} is in use" in get_error(f"--port={port}")
    assert "--port must be between" in get_error("--port=70000")
    assert "--max_minutes must be positive" in get_error("--max_minutes=0")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'affectnet[serve]'" in get_error()
