"""Comparison of a finished ONNX graph with ``Predictor``, on inputs of other lengths than it was traced with."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import torch
from scipy.io import wavfile

from affectnet.errors import InputError
from affectnet.features.speech_backbones import BACKBONES, SpeechBackbone
from affectnet.inference.export.onnx_plan import OnnxPlan
from affectnet.inference.export.onnx_tracing import disable_logging, format_cause
from affectnet.inference.export.synthetic_speech import synthesize_long_speech, synthesize_speech
from affectnet.inference.predictor import Predictor
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.downloads import CONFIG_FILE
from affectnet.io.pretrained import load_model_json, load_tokenizer
from affectnet.runs.exports import ONNX_FILE

ABSOLUTE_TOLERANCE = 1e-3
# The rounding error of a rating on a scale up to 100 or 1,000 grows with its magnitude.
RELATIVE_TOLERANCE = 2e-5
# One text for each of the test clips.
TEST_TEXTS = ("good", "What a very bad day this has been!", "No.", "very good day, very bad day. " * 100)
# onnxruntime's severity level that logs only fatal errors.
FATAL_SEVERITY = 4


def validate_graph(plan: OnnxPlan, index_path: Path, trust: bool) -> float:
    """Check that the graph beside ``index_path`` reproduces ``Predictor`` on synthetic inputs.

    Returns:
        The maximum absolute difference of a rating or a class probability.

    Raises:
        InputError: If the graph fails to run, or a difference exceeds the tolerance.
    """
    clips = _create_test_clips(plan)
    table = _run_predictor(plan, clips, index_path, trust)
    graph_outputs = _run_graph(plan, clips, index_path.with_name(ONNX_FILE))
    max_difference = 0.0
    for target, actual in zip(plan.spec.targets, graph_outputs, strict=True):
        columns = [f"{target.name}_prob_{label}" for label in target.classes] or [target.name]
        expected = table.reindex(columns=columns).to_numpy(float)
        if np.isnan(expected).all():
            raise _create_error(plan, f"cannot be checked, as Predictor scores nothing ({table['error'].iloc[-1]})")
        max_difference = max(max_difference, float(np.abs(np.nan_to_num(actual - expected)).max()))
        if not np.allclose(actual, expected, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE, equal_nan=True):
            raise _create_error(
                plan, f"differs from Predictor in {target.name!r}, by {max_difference:.1e} where both predict"
            )
    return max_difference


def _create_test_clips(plan: OnnxPlan) -> list[np.ndarray]:
    """Return a short clip, a quiet one with long pauses, silence, and one that spans two encoder windows."""
    speech_encoders = [encoder_pass.encoder for encoder_pass in plan.passes if encoder_pass.reads_audio]
    model_types = [load_model_json(encoder.model, None, CONFIG_FILE)["model_type"] for encoder in speech_encoders]
    window_samples = min((BACKBONES.get(name, SpeechBackbone).max_samples for name in model_types), default=0)
    long_seconds = max(window_samples / SAMPLE_RATE + 3.0001, 2 * plan.short_clip_rule.short_speech_seconds)

    silence = np.random.default_rng(0).normal(0, 1e-4, SAMPLE_RATE).astype(np.float32)
    first_phrase, second_phrase = synthesize_speech(1.3, seed=1) / 10, synthesize_speech(0.9, seed=2) / 10
    return [
        synthesize_speech(0.31, seed=3),
        np.concatenate([silence, first_phrase, silence, second_phrase, silence]),
        silence,
        synthesize_long_speech(long_seconds, plan.audio_preprocessing),
    ]


def _run_predictor(plan: OnnxPlan, clips: Sequence[np.ndarray], index_path: Path, trust: bool) -> pd.DataFrame:
    # Warnings about the synthetic silence and the truncated text would only mislead.
    with tempfile.TemporaryDirectory() as directory, disable_logging(logging.WARNING):
        paths = [str(Path(directory, f"{index}.wav")) for index in range(len(clips))]
        for path, clip in zip(paths, clips, strict=True):
            wavfile.write(path, SAMPLE_RATE, clip)
        columns: dict[str, Any] = {
            encoder_pass.encoder.input: paths if encoder_pass.reads_audio else TEST_TEXTS
            for encoder_pass in plan.passes
        }
        if any(encoder_pass.reads_audio for encoder_pass in plan.passes):
            # A row with start and end times is not segmented into utterances.
            columns |= {"start": 0.0, "end": [clip.size / SAMPLE_RATE for clip in clips]}
        return Predictor(index_path, trust, device="cpu", cache_dir=directory).predict(pd.DataFrame(columns))


def _run_graph(plan: OnnxPlan, clips: Sequence[np.ndarray], graph_path: Path) -> list[np.ndarray]:
    """Return each target's outputs [rows, outputs] for ``clips`` and ``TEST_TEXTS``."""
    feeds: list[dict[str, np.ndarray]] = [{} for _ in clips]
    for encoder_pass in plan.passes:
        row_inputs = clips
        if not encoder_pass.reads_audio:
            tokenizer = load_tokenizer(encoder_pass.encoder.model, None)
            row_inputs = [np.array(tokenizer(text, verbose=False)["input_ids"], np.int64) for text in TEST_TEXTS]
        for feed, row_input in zip(feeds, row_inputs, strict=True):
            feed[encoder_pass.input_name] = row_input[None]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = FATAL_SEVERITY
    try:
        session = onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])
        outputs_by_row = [session.run(None, feed) for feed in feeds]
    except Exception as error:  # onnxruntime's errors share no base class.
        raise _create_error(plan, f"does not run ({format_cause(error)})") from error
    return [np.stack(outputs).reshape(len(feeds), -1) for outputs in zip(*outputs_by_row, strict=True)]


def _create_error(plan: OnnxPlan, reason: str) -> InputError:
    features = ", ".join(repr(shape.name) for shape in plan.spec.features)
    return InputError(f"The ONNX graph of {features} {reason}, so nothing was written. Export without --onnx.")
