"""A checkpoint accepts an extractor only with the attribute changes that it was trained with."""

import json
import time

import numpy as np
import pytest
import torch
from helpers import make_rows

import affectnet
from affectnet.features import Context, TextExtractor
from affectnet.runs.checkpoints import DATA_KEY, METADATA_KEY

ROWS = make_rows(44).assign(dialogue=lambda rows: rows["speaker"], turn=range(44))


class ScaledLength(TextExtractor):
    def __init__(self, scale: float = 1.0):
        self.scale = scale
        self.offset = 0

    def extract(self, inputs):
        return [np.array([self.scale * len(text) + self.offset]) for text in inputs]


class TimestampedLength(ScaledLength):
    def __init__(self):
        super().__init__()
        self.creation_time = time.time_ns()


def create_data(extractor_class=ScaledLength, **changes):
    extractor = extractor_class()
    vars(extractor).update(changes)
    return affectnet.AffectData(ROWS, ["valence"], {"length": extractor, "context": Context("length")}, seeds=1)


def compute_fingerprint(data):
    return data.extract_features().spec.features[0].fingerprint


def test_fingerprint_covers_attribute_that_is_no_argument():
    fingerprints = [compute_fingerprint(create_data(offset=offset)) for offset in (0, 1, 2, 2)]
    assert len(set(fingerprints)) == 3
    assert fingerprints[2] == fingerprints[3]


def test_fingerprint_ignores_nondeterministic_attribute():
    assert compute_fingerprint(create_data(TimestampedLength)) == compute_fingerprint(create_data(TimestampedLength))


@pytest.mark.parametrize("stored_format", [6, 7])
def test_validate_requires_same_changed_attributes(stored_format):
    path = affectnet.fit(create_data(scale=2.0, offset=5), affectnet.LinearProbe(), report=False).path / "model.ckpt"
    if stored_format == 6:
        checkpoint = torch.load(path)
        assert json.loads(checkpoint[DATA_KEY]["recipe"])["features"]["length"]["changes"] == {"scale": 2, "offset": 5}
        checkpoint[METADATA_KEY]["format"] = 6
        for feature in checkpoint[METADATA_KEY]["layout"]["features"]:
            feature["fingerprint"] = "0" * 64
        torch.save(checkpoint, path)

    run = affectnet.validate(create_data(scale=2.0, offset=5), ckpt_path=path, report=False)
    assert len(run.predictions) > 0
    for changes in ({"scale": 2.0}, {"scale": 3.0, "offset": 5}):
        with pytest.raises(affectnet.InputError, match="length: ScaledLength"):
            affectnet.validate(create_data(**changes), ckpt_path=path, report=False)
