"""The keys under which checkpoints and the cache store manifest options and audio properties."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import soundfile
from helpers import make_tone

from affectnet.io.audio.decoding import AudioInfo
from affectnet.io.audio.recordings import inspect_recordings
from affectnet.io.cache import Cache, digest_file, digest_json
from affectnet.io.manifest_options import ManifestOptions

STORED_OPTIONS = {
    "columns": {"audio": "file"},
    "sheet": "Final",
    "channel": 2,
    "missing_values": [999],
    "real_values": {"valence": [-1]},
    "audio_root": "recordings",
    "audio_path": "{audio}.wav",
    "speaker_pattern": r"^\d\d",
    "relabel": {"emotion": {"W": "anger"}},
    "where": {"age": {"min": 18}},
}


def test_manifest_options_round_trip_covers_every_field():
    options = ManifestOptions.from_dict(STORED_OPTIONS)
    assert options.to_dict() == STORED_OPTIONS
    assert all(getattr(options, field.name) != getattr(ManifestOptions(), field.name) for field in fields(options))


def test_missing_manifest_options_take_defaults():
    assert ManifestOptions.from_dict({"columns": {"audio": "file"}}) == ManifestOptions(columns={"audio": "file"})


def test_audio_info_and_downmix_use_stored_keys():
    path, tone = Path("antiphase.wav"), make_tone()
    soundfile.write(path, np.c_[tone, -tone], 16_000, "FLOAT")
    (recording,) = inspect_recordings([(path, None)], Cache()).values()
    file_digest = digest_json(["audio", 1, digest_file(path)])
    stored = json.loads(Cache().get(digest_json(["survey", file_digest, None])))
    assert set(stored) == {"samples", "channels", "sound", "mixing", "has_gaps", "landmark", "peak_at"}
    assert stored["mixing"] == {"channel": None, "inverted": [1], "full_scale": 1.0}
    assert AudioInfo.from_dict(stored) == recording.info
    assert recording.content_digest == digest_json([file_digest, stored["mixing"]])
