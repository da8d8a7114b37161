"""A server in a thread of the test process, and synthetic recordings to upload."""

import threading
from contextlib import contextmanager
from io import BytesIO
from unittest import mock

import httpx2
import numpy as np
import soundfile

from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.inference.server import service
from affectnet.inference.server.http_server import HttpServer
from affectnet.inference.server.limits import Limits
from affectnet.inference.server.sockets import bind_socket, format_url

SAMPLE_RATE = 16_000
# The channel and the start in seconds of each turn of a call.
TURNS = [(0, 0.5), (1, 4.0), (0, 7.5), (1, 11.0)]
TURN_SECONDS, CALL_SECONDS = 2, 14


def create_service(predictor, **options):
    """Create a service that ignores the Whisper model in this machine's download cache."""
    with mock.patch.object(service, "find_cached_whisper", return_value=None):
        return service.PredictionService(predictor, **options)


@contextmanager
def run_server(prediction_service, **limits):
    """Yield an HTTP client of a server on a free loopback port."""
    with bind_socket("127.0.0.1", 0) as listener:
        server, url = HttpServer(prediction_service, listener, Limits(**limits)), format_url(listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def encode_file(samples, file_format="WAV", sample_rate=SAMPLE_RATE, **options):
    buffer = BytesIO()
    soundfile.write(buffer, samples, sample_rate, format=file_format, **options)
    return buffer.getvalue()


def synthesize_call():
    """Return the samples [samples, 2] of ``TURNS``."""
    samples = np.zeros((CALL_SECONDS * SAMPLE_RATE, 2), np.float32)
    for seed, (channel, start) in enumerate(TURNS):
        first = round(start * SAMPLE_RATE)
        samples[first : first + TURN_SECONDS * SAMPLE_RATE, channel] = synthesize_speech(TURN_SECONDS, seed)
    return samples


def format_rttm(speaker_names):
    """Return ``TURNS`` as an RTTM file for call.wav, with the speaker of each channel in ``speaker_names``."""
    lines = (
        f"SPEAKER call 1 {start} {TURN_SECONDS} <NA> <NA> {speaker_names[index]} <NA> <NA>\n" for index, start in TURNS
    )
    return "".join(lines).encode()
