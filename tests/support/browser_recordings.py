"""Recordings in the containers of a browser's MediaRecorder, which have neither a duration nor an index."""

from io import BytesIO

import av

# The codec and the muxer options, by container.
RECORDER_FORMATS = {
    "webm": ("libopus", {"live": "1"}),
    "mp4": ("aac", {"movflags": "frag_keyframe+empty_moov+default_base_moof", "frag_duration": "500000"}),
}


def encode_stream(samples, container_format):
    """Return the bytes of 48 kHz mono ``samples`` in a container of ``RECORDER_FORMATS``."""
    codec, options = RECORDER_FORMATS[container_format]
    buffer = BytesIO()
    with av.open(buffer, "w", container_format, container_options=options) as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()
