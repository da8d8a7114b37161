"""OpenSmile, compared with the opensmile package, which creates a new engine for each clip."""

import numpy as np
import opensmile
import pytest
from helpers import DEVICE, make_tone

from affectnet.features import OpenSmile


def extract_functionals(clips, feature_set="eGeMAPSv02"):
    extractor = OpenSmile(feature_set)
    extractor.load(DEVICE)
    return extractor.extract(clips)


@pytest.mark.filterwarnings("ignore:Segment too short")
@pytest.mark.parametrize("feature_set", ["eGeMAPSv02", "GeMAPSv01b", "ComParE_2016", "emobase"])
def test_reused_engine_matches_package(feature_set):
    noise = np.random.default_rng(0).normal(0, 0.1, 9000).astype(np.float32)
    clips = [make_tone(), noise, noise[:50], make_tone(330, 0.3), np.zeros(4000, np.float32), noise[:900], make_tone()]
    smile = opensmile.Smile(opensmile.FeatureSet[feature_set], opensmile.FeatureLevel.Functionals)
    np.testing.assert_array_equal(
        extract_functionals(clips, feature_set), [smile(clip, 16_000).ravel() for clip in clips]
    )


def test_multithreaded_extraction_matches_package(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    rng = np.random.default_rng(0)
    clips = [
        make_tone(200 + size / 50, 3)[:size] + rng.normal(0, 0.05, size).astype(np.float32)
        for size in (9000, 30_001, 2240, 16_160)
    ]
    smile = opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02, opensmile.FeatureLevel.Functionals)
    expected = [smile.process_signal(clip, 16_000).to_numpy()[0] for clip in clips]
    np.testing.assert_array_equal(extract_functionals(clips * 5), expected * 5)


def test_too_short_clip_gives_nan():
    assert np.isnan(extract_functionals([make_tone()[:400]])).all()


def test_loud_clip_is_clipped_instead_of_overflowing():
    loud = 5 * make_tone(200)
    actual, expected = extract_functionals([loud, np.clip(loud, -1, 0.99997)])
    np.testing.assert_array_equal(actual, expected)
