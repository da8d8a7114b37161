"""The ONNX graph against Predictor, on other inputs than the export's own validation uses."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from helpers import RAW_AUDIO, ROOT, make_component
from tokenizers import Tokenizer

import affectnet
from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.features.vad.detection import AudioPreprocessingConfig
from affectnet.inference.export.synthetic_speech import synthesize_long_speech, synthesize_speech

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from affectnet.inference.export import onnx_graph, onnx_tracing  # noqa: E402

pytestmark = pytest.mark.slow

SAMPLE_RATE = 16_000
DEFAULT_PREPROCESSING = AudioPreprocessingConfig(trim_pauses=True, normalize_level=True, vad="hybrid")
CPU = torch.device("cpu")


class InPlaceHead(torch.nn.Module):
    """A head that modifies its input in place, through a view."""

    def __init__(self, input_width, output_width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(input_width), torch.nn.Linear(input_width, output_width))

    def forward(self, inputs):
        inputs.view(-1).mul_(2)
        return self.layers(inputs.tanh())


def fit_checkpoint(project, **features):
    project.rows = project.rows[:33].assign(audio=[f"{index}.wav" for index in range(33)])
    for index, path in enumerate(project.rows["audio"]):
        soundfile.write(path, synthesize_speech(0.7 + index / 100, index) * (1 + index % 3) / 3, SAMPLE_RATE)
    project.data |= {"features": features, "folds": 2}
    return project.fit("run", "--trainer.max_epochs", 2).checkpoint


def compare_with_predictor(directory, clips=None, texts=None, trust=False):
    """Assert that the export's graph matches Predictor, and return whether each row has a prediction."""
    columns = {"text": texts} if texts else {}
    if clips:
        paths = [f"new-{index}.wav" for index in range(len(clips))]
        for path, clip in zip(paths, clips, strict=True):
            soundfile.write(path, clip, SAMPLE_RATE, "FLOAT")
        # A row with start and end times is not segmented, however long it is.
        columns |= {"audio": paths, "start": 0, "end": [clip.size / SAMPLE_RATE for clip in clips]}
    table = Predictor(directory, trust).predict(pd.DataFrame(columns))

    session = onnxruntime.InferenceSession(directory / "model.onnx")
    for index, row in table.iterrows():
        feed = {"audio": clips[index][None]} if clips else {}
        if texts:
            (tokenizer_path,) = directory.glob("models/*/tokenizer.json")
            feed["input_ids"] = np.array([Tokenizer.from_file(str(tokenizer_path)).encode(texts[index]).ids])
        for output, actual in zip(session.get_outputs(), session.run(None, feed), strict=True):
            probabilities = row.filter(like=f"{output.name}_prob_").to_numpy(float)
            expected = probabilities if probabilities.size else row[output.name]
            np.testing.assert_allclose(actual, [expected], rtol=0, atol=1e-3)
    return (table["error"] == "").tolist()


def run_subgraph(subgraph, *inputs):
    model = onnx.helper.make_model(subgraph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=8)
    feed = {info.name: np.asarray(value) for info, value in zip(subgraph.input, inputs, strict=True)}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def test_multimodal_graph_with_vad_matches_predictor(project, tiny):
    project.data["targets"] = ["valence", "emotion"]
    project.config["model"]["fusion"] = "affectnet.models.GatedFusion"
    checkpoint = fit_checkpoint(
        project,
        voice=make_component("SpeechEncoder", model=tiny("whisper"), pooling="mean_std"),
        words=make_component("TextEncoder", model=tiny("bert"), layer=1),
        last=make_component("SpeechEncoder", model=tiny("whisper"), layer="last", pooling="mean_std"),
    )
    directory = Path("export")
    main(["export", "--ckpt_path", str(checkpoint), "--out", str(directory), "--onnx"])

    noise = np.random.default_rng(0).normal(0, 1e-3, 2 * SAMPLE_RATE).astype(np.float32)
    long_clip = synthesize_long_speech(64, DEFAULT_PREPROCESSING, 7)
    assert DEFAULT_PREPROCESSING.analyze_waveform(torch.from_numpy(long_clip))[0].sum() * 512 > 60 * SAMPLE_RATE
    clip_with_dc_offset = np.concatenate([noise, synthesize_speech(2, 5), noise, synthesize_speech(1, 6)]) + 0.1
    clips = [clip_with_dc_offset, synthesize_speech(0.4, 8) / 30, long_clip, noise]
    texts = ["bad day", "", "very good " * 99, "good"]
    assert compare_with_predictor(directory, clips, texts) == [True, True, True, False]

    onnx.checker.check_model(directory / "model.onnx")
    content = (directory / "model.onnx").read_bytes()
    assert [path for path in (ROOT, project.directory, "site-packages") if str(path).encode() in content] == []
    assert "Silero Team" in (directory / "LICENSE-silero-vad").read_text()
    assert re.search(r"^\| Silero VAD.* \| MIT \|$", (directory / "README.md").read_text(), re.MULTILINE)
    features = json.loads((directory / "affectnet.json").read_text())["data"]["recipe"]["features"]
    assert {feature["arguments"]["precision"] for feature in features.values()} == {"full"}


def test_graph_of_int8_checkpoint_keeps_rounded_weights(project, tiny):
    project.data |= RAW_AUDIO | {"targets": ["valence"]}
    checkpoint = fit_checkpoint(
        project,
        voice=make_component("SpeechEncoder", model=tiny("wav2vec2"), precision="int8"),
        words=make_component("TextEncoder", model=tiny("bert"), precision="int8"),
    )
    directory = affectnet.export(checkpoint, "export", onnx=True)
    features = json.loads((directory / "affectnet.json").read_text())["data"]["recipe"]["features"]
    assert {feature["arguments"]["precision"] for feature in features.values()} == {"int8_weights"}
    assert compare_with_predictor(directory, [synthesize_speech(1.3, 9)], ["very good day"]) == [True]
    rows = pd.DataFrame({"audio": ["new-0.wav"], "text": "very good day"})
    exported, trained = (Predictor(path).predict(rows)["valence"] for path in (directory, checkpoint))
    np.testing.assert_allclose(exported, trained, rtol=0, atol=0.01)


def test_graph_with_custom_head_and_external_weights_runs_documented_example(project, tiny, monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_EMBEDDED_WEIGHT_BYTES", 0)
    project.data |= RAW_AUDIO | {"targets": ["emotion"]}
    project.config["model"]["head"] = f"{__name__}.InPlaceHead"
    checkpoint = fit_checkpoint(project, voice=make_component("SpeechEncoder", model=tiny("wav2vec2"), layer=1))
    with pytest.raises(InputError, match="--trust"):
        affectnet.export(checkpoint, "export", onnx=True)
    directory = Path(shutil.move(affectnet.export(checkpoint, "export", onnx=True, trust=True), "emotions"))
    assert (directory / "model.onnx.data").exists()
    clips = [synthesize_speech(seconds, 9) for seconds in (0.01, 0.03, 0.2, 2.2, 60.5)]
    assert compare_with_predictor(directory, clips, trust=True) == [False, False, True, True, True]

    soundfile.write("clip.wav", synthesize_speech(1.5, 40), SAMPLE_RATE)
    page = (ROOT / "docs/how-to/export.md").read_text()
    (example,) = re.findall(r"^```py\n(import json.*?)^```", page, re.MULTILINE | re.DOTALL)
    blocked_imports = "import sys; sys.modules.update(torch=None, affectnet=None, onnx=None)\n"
    output = subprocess.check_output([sys.executable, "-c", blocked_imports + example], text=True)
    printed_probabilities = dict(line.split() for line in output.splitlines())
    assert list(printed_probabilities) == ["anger", "joy", "sadness"]
    expected = Predictor(directory, trust=True).predict("clip.wav").iloc[0]
    for label, probability in printed_probabilities.items():
        assert float(probability) == pytest.approx(expected[f"emotion_prob_{label}"], abs=1e-3)


@pytest.mark.parametrize(
    ("model_name", "arguments"),
    [
        *((name, {}) for name in ("wav2vec2-pre-norm", "hubert-batch-norm", "wavlm", "wavlm-pre-norm", "data2vec")),
        ("exhubert", {"layer": 2}),
        ("whisper", {}),
        ("whisper", {"full_window": True, "pooling": "mean_std"}),
    ],
)
def test_traced_speech_encoder_matches_at_any_length(tiny, model_name, arguments):
    encoder = SpeechEncoder(tiny(model_name), **arguments)
    encoder.load(CPU)
    subgraph = onnx_tracing.trace_speech_window(model_name, encoder.backbone)
    for sample_count in (1, 399, 721, 40_001):
        clip = synthesize_speech(3, 1)[1000 : 1000 + sample_count]
        np.testing.assert_allclose(run_subgraph(subgraph, clip, 0, 1)[0], encoder.extract([clip]), atol=5e-4)


@pytest.mark.parametrize("model_name", ["xlm-roberta", "deberta", "deberta-v1", "modernbert"])
def test_traced_text_encoder_matches_at_any_length(tiny, model_name):
    encoder = TextEncoder(tiny(model_name), max_tokens=200)
    encoder.load(CPU)
    subgraph = onnx_tracing.trace_text_encoder(model_name, encoder)
    tokenizer = Tokenizer.from_file(f"{tiny(model_name)}/tokenizer.json")
    for text in ("", "very good day", "bad day very good " * 70):
        actual = run_subgraph(subgraph, tokenizer.encode(text).ids)[0]
        np.testing.assert_allclose(actual, encoder.extract([text]), atol=1e-4)


@pytest.mark.parametrize(
    ("trim_pauses", "normalize_level", "vad"),
    [(True, False, "silero"), (True, False, "hybrid"), (False, True, "hybrid")],
)
def test_traced_trimming_and_normalization_work_separately(trim_pauses, normalize_level, vad):
    subgraph = onnx_tracing.trace_audio_preprocessing(AudioPreprocessingConfig(trim_pauses, normalize_level, vad))
    clip = np.pad(synthesize_speech(1, 2), 2 * SAMPLE_RATE) + np.float32(0.01)
    preprocessed, has_speech = run_subgraph(subgraph, clip)
    assert has_speech
    if trim_pauses:
        assert 0.7 * SAMPLE_RATE < preprocessed.size < 1.5 * SAMPLE_RATE
        assert preprocessed.max() == clip.max()
    else:
        np.testing.assert_allclose(preprocessed, 0.05 * (clip - clip.mean()) / clip.std(), rtol=0.01, atol=1e-6)
    assert run_subgraph(subgraph, np.zeros(1, np.float32))[0].tolist() == [0]


def test_unsupported_features_are_rejected_by_name(project, tiny, capsys):
    checkpoint = fit_checkpoint(
        project,
        numbers=make_component("Columns", names=["a"]),
        conformer=make_component("SpeechEncoder", model=tiny("w2v-bert")),
    )
    with pytest.raises(SystemExit):
        main(["export", "--ckpt_path", str(checkpoint), "--out", "new/export", "--onnx"])
    message = capsys.readouterr().err
    assert re.search("'numbers'.*Columns", message)
    assert re.search("'conformer'.*wav2vec2-bert", message)
    assert not Path("new").exists()


def test_head_with_data_dependent_branch_is_rejected(project, tiny):
    project.config["model"]["head"] = "user_parts.UnbatchableHead"
    checkpoint = fit_checkpoint(project, words=make_component("TextEncoder", model=tiny("bert")))
    with pytest.raises(InputError, match=r"model\.head \(user_parts\.UnbatchableHead\)"):
        affectnet.export(checkpoint, "export", onnx=True, trust=True)
    assert not Path("export").exists()


def test_text_graph_matches_predictor_and_validation_rejects_wrong_graph(project, tiny, monkeypatch):
    project.config["model"]["fusion"] = "concatenate"
    checkpoint = fit_checkpoint(project, words=make_component("TextEncoder", model=tiny("bert")))
    directory = affectnet.export(checkpoint, "export", onnx=True)
    assert all(compare_with_predictor(directory, texts=["day", "very bad day"]))

    pool_for_tracing = TextEncoder.pool_for_tracing
    monkeypatch.setattr(TextEncoder, "pool_for_tracing", lambda self, token_ids: pool_for_tracing(self, token_ids[:7]))
    with pytest.raises(InputError, match=r"Predictor.*'valence'"):
        affectnet.export(checkpoint, "wrong", onnx=True)
    assert not Path("wrong").exists()


@pytest.mark.parametrize(
    ("speech_model", "text_model", "settings"),
    [
        (
            "whisper",
            "bert",
            {"fusion": "cross_attention", "pooling": "attentive", "frozen_weight": 0.5, "max_seconds": 2},
        ),
        ("wavlm", None, {"lora_rank": 2, "frozen_weight": 0, "pooling": "mean", "max_seconds": 3}),
        (None, "modernbert", {"frozen_weight": 0}),
    ],
    ids=["cross_attention", "speech_lora", "text"],
)
def test_end_to_end_graph_matches_predictor_at_any_length(project, tiny, speech_model, text_model, settings):
    project.data |= RAW_AUDIO | {"targets": ["valence", "emotion"]}
    project.config["model"] = make_component("EndToEndModel", encoder_learning_rate=0.02, **settings)
    features, clips, texts = {}, None, None
    if speech_model:
        features["voice"] = make_component("SpeechEncoder", model=tiny(speech_model), trainable_layers="all")
        clips = [synthesize_speech(seconds, 9) for seconds in (0.3, 1.9, 7.00013)]
    if text_model:
        features["words"] = make_component("TextEncoder", model=tiny(text_model), max_tokens=40, trainable_layers=1)
        texts = ["", "very bad day", "very good " * 99]
    directory = affectnet.export(fit_checkpoint(project, **features), "export", onnx=True)
    assert compare_with_predictor(directory, clips, texts) == [True] * 3
    onnx.checker.check_model(directory / "model.onnx")


def test_speech_encoders_with_different_windows_are_rejected(project, tiny):
    project.data |= RAW_AUDIO
    project.config["model"] = make_component("EndToEndModel", pooling="attentive", max_seconds=45)
    features = {name: make_component("SpeechEncoder", model=tiny(name)) for name in ("whisper", "wav2vec2")}
    with pytest.raises(InputError, match=r"model\.max_seconds of at most 30\."):
        affectnet.export(fit_checkpoint(project, **features), "export", onnx=True)
    assert not Path("export").exists()
