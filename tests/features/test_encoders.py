"""Speech and text encoders, compared with transformers on one unpadded input at a time."""

import io
import json
import math
import shutil

import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import tiny_models
import torch
import transformers as hf
from helpers import DEVICE, make_tone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from affectnet.errors import InputError
from affectnet.features import SpeechEncoder, TextClassifier, TextEncoder
from affectnet.io.audio.decoding import decode_audio
from affectnet.io.cache import Cache

RNG = np.random.default_rng(0)
CLIPS = [
    make_tone(200 + size / 50, 3)[:size] + RNG.normal(0, 0.05, size).astype(np.float32)
    for size in (9000, 30_001, 2240, 16_160)
]
TEXTS = ["good day", "", "very very bad day very bad", "None", "😀"]


def mark_slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def extract_vectors(extractor, inputs):
    extractor.load(DEVICE)
    return extractor.extract(inputs)


def get_encoder_and_inputs(architecture):
    return (TextEncoder, TEXTS) if architecture in tiny_models.TEXT else (SpeechEncoder, CLIPS)


def compute_layer_means(output, frame_count=None):
    """Pool the transformers ``output`` for a single input to [layers, width]."""
    layers = [*output.hidden_states[:-1], output.last_hidden_state]
    return torch.stack([layer[0, :frame_count].mean(0) for layer in layers]).numpy()


@pytest.mark.parametrize(
    "name",
    [
        *tiny_models.SPEECH,
        "xls-r",
        "wav2vec2-emotion",
        *mark_slow("facebook/wav2vec2-base-960h", "openai/whisper-tiny"),
    ],
)
@torch.no_grad()
def test_speech_encoder_matches_transformers(tiny, name):
    model = name if "/" in name else tiny(name)
    network, preprocessor = hf.AutoModel.from_pretrained(model).eval(), hf.AutoFeatureExtractor.from_pretrained(model)
    vectors = extract_vectors(SpeechEncoder(model, full_window=True, precision="full"), CLIPS)
    for clip, actual in zip(CLIPS, vectors, strict=True):
        inputs = preprocessor(clip, sampling_rate=16_000, return_tensors="pt")
        if "whisper" in name:
            output, frame_count = network.encoder(**inputs, output_hidden_states=True), math.ceil(clip.size / 320)
        else:
            output = network(**inputs, output_hidden_states=True)
            frame_count = int(inputs.attention_mask.sum()) if name == "w2v-bert" else None
        np.testing.assert_allclose(actual, compute_layer_means(output, frame_count), atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_unpadded_whisper_matches_truncated_position_embeddings(tiny):
    model = tiny("whisper")
    preprocessor = hf.AutoFeatureExtractor.from_pretrained(model)
    for clip, actual in zip(CLIPS, extract_vectors(SpeechEncoder(model), CLIPS), strict=True):
        encoder, frame_count = hf.AutoModel.from_pretrained(model).encoder.eval(), math.ceil(clip.size / 320)
        encoder.config.max_source_positions = frame_count
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:frame_count])
        inputs = preprocessor(clip, sampling_rate=16_000, max_length=320 * frame_count, return_tensors="pt")
        np.testing.assert_allclose(actual, compute_layer_means(encoder(**inputs, output_hidden_states=True)), atol=1e-4)


@pytest.mark.parametrize("architecture", ["wav2vec2", "w2v-bert", "whisper"])
def test_short_and_silent_clips_give_finite_vectors(tiny, architecture):
    clips = [make_tone()[:1], make_tone()[:160], np.zeros(8000, np.float32), make_tone()]
    vectors = extract_vectors(SpeechEncoder(tiny(architecture)), clips)
    assert np.stack(vectors).shape == (4, 3, 32)
    assert np.isfinite(vectors).all()


def test_long_clip_is_averaged_over_windows(tiny):
    halves = [make_tone(200, 20), make_tone(900, 20)]
    full_vector, *half_vectors = extract_vectors(SpeechEncoder(tiny("whisper")), [np.concatenate(halves), *halves])
    np.testing.assert_allclose(full_vector, np.mean(half_vectors, axis=0), atol=1e-5)
    assert np.abs(half_vectors[0] - half_vectors[1]).max() > 0.01


@pytest.mark.parametrize(
    "name", [*tiny_models.TEXT, "modernbert-masked", *mark_slow("sentence-transformers/all-MiniLM-L6-v2")]
)
@torch.no_grad()
def test_text_encoder_matches_transformers(tiny, name):
    model = name if "/" in name else tiny(name)
    network, tokenizer = hf.AutoModel.from_pretrained(model).eval(), hf.AutoTokenizer.from_pretrained(model)
    for text, actual in zip(TEXTS, extract_vectors(TextEncoder(model), TEXTS), strict=True):
        output = network(tokenizer(text, return_tensors="pt").input_ids, output_hidden_states=True)
        np.testing.assert_allclose(actual, compute_layer_means(output), atol=1e-4)


def test_long_text_is_truncated_to_model_limit(tiny):
    actual, expected = extract_vectors(TextEncoder(tiny("bert")), ["good " * 10_000, "good " * 62])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("create_config", "max_length"),
    [
        (lambda: hf.GPT2Config(**tiny_models.SIZE, vocab_size=10, n_positions=16), 16),
        (lambda: hf.T5Config(vocab_size=10, d_model=32, d_ff=32, num_layers=2, num_heads=2), 40),
        (lambda: hf.XLNetConfig(vocab_size=10, d_model=32, d_inner=32, n_layer=2, n_head=2), 40),
    ],
    ids=["aliased key", "no limit", "limit of -1"],
)
@torch.no_grad()
def test_max_length_is_read_from_any_config(tiny, create_config, max_length):
    network, tokenizer = (
        hf.AutoModel.from_config(create_config()).eval(),
        hf.AutoTokenizer.from_pretrained(tiny("bert")),
    )
    network.save_pretrained("model")
    tokenizer.save_pretrained("model")
    text = "good bad " * 50
    encoder = network.get_encoder() if network.config.is_encoder_decoder else network
    token_ids = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt").input_ids
    actual, _ = extract_vectors(TextEncoder("model", max_tokens=40), [text, "good"])
    np.testing.assert_allclose(actual, compute_layer_means(encoder(token_ids, output_hidden_states=True)), atol=1e-4)


@pytest.mark.parametrize("architecture", ["wav2vec2", "wavlm", "data2vec", "w2v-bert"])
def test_output_adapter_is_ignored(tiny, architecture):
    hf.AutoModel.from_pretrained(tiny(architecture), add_adapter=True).save_pretrained("adapted")
    hf.AutoFeatureExtractor.from_pretrained(tiny(architecture)).save_pretrained("adapted")
    expected = extract_vectors(SpeechEncoder(tiny(architecture)), CLIPS)
    np.testing.assert_allclose(extract_vectors(SpeechEncoder("adapted"), CLIPS), expected, atol=1e-5)


@pytest.mark.parametrize("mismatch", ["missing", "unexpected"])
def test_mismatched_weights_raise(tiny, tmp_path, mismatch):
    model = shutil.copytree(tiny("hubert"), tmp_path / "model")
    weights_path = model / "model.safetensors"
    weights = {name: weight.clone() for name, weight in safetensors.torch.load_file(weights_path).items()}
    if mismatch == "missing":
        del weights["encoder.layers.0.attention.k_proj.weight"]
    else:
        weights["encoder.layers.0.extra.weight"] = torch.ones(2)
    safetensors.torch.save_file(weights, weights_path)
    with pytest.raises(InputError, match=r"encoder\.layers\.0"):
        extract_vectors(SpeechEncoder(str(model)), CLIPS)


def test_wrong_modality_raises(tiny):
    with pytest.raises(InputError, match=r"bert.*SpeechEncoder.*wav2vec2"):
        extract_vectors(SpeechEncoder(tiny("bert")), CLIPS)
    with pytest.raises(InputError, match=r"wav2vec2.*SpeechEncoder"):
        extract_vectors(TextEncoder(tiny("wav2vec2")), TEXTS)


@pytest.mark.parametrize(
    "architecture", ["wav2vec2", "wav2vec2-pre-norm", "wavlm", "w2v-bert", "whisper", *tiny_models.TEXT]
)
def test_early_exit_returns_only_lower_layers(tiny, architecture):
    encoder_class, inputs = get_encoder_and_inputs(architecture)
    all_layers = np.stack(extract_vectors(encoder_class(tiny(architecture)), inputs))
    for layer in range(3):
        actual = extract_vectors(encoder_class(tiny(architecture), layer), inputs)
        np.testing.assert_array_equal(actual, all_layers[:, : layer + 1])
    with pytest.raises(InputError, match=r"layer 3.*0 to 2"):
        encoder_class(tiny(architecture), 3).load(torch.device("cpu"))


@pytest.mark.parametrize("architecture", ["xls-r", "wavlm", "w2v-bert", "whisper", "exhubert", *tiny_models.TEXT])
def test_half_precision_is_close_to_full_precision(tiny, architecture):
    encoder_class, inputs = get_encoder_and_inputs(architecture)
    full = np.stack(extract_vectors(encoder_class(tiny(architecture), precision="full"), inputs))
    half = np.stack(extract_vectors(encoder_class(tiny(architecture), precision="half"), inputs))
    assert 0 < np.linalg.norm(half - full) / np.linalg.norm(full) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("model", ["facebook/wav2vec2-base-960h", "openai/whisper-base"])
def test_half_precision_preserves_real_vectors_and_probe_scores(corpora, model):
    paths = sorted((corpora / "emodb/wav").glob("*[WT]a.wav"))[::3]
    clips, labels = [decode_audio(path)[8000:20_000] for path in paths], [path.name[5] for path in paths]
    full = np.stack(extract_vectors(SpeechEncoder(model, precision="full"), clips))
    half = np.stack(extract_vectors(SpeechEncoder(model, precision="half"), clips))
    relative_errors = np.linalg.norm(half - full, axis=(1, 2)) / np.linalg.norm(full, axis=(1, 2))
    assert relative_errors.mean() < 0.02
    assert relative_errors.max() < 0.05
    probe = make_pipeline(StandardScaler(), LogisticRegression()).fit(full[::2, 4], labels[::2])
    np.testing.assert_allclose(probe.predict_proba(half[:, 4]), probe.predict_proba(full[:, 4]), atol=0.02)


@pytest.mark.parametrize(
    "config_overrides",
    [{}, {"model_type": "ExHuBERT"}, {"num_hidden_layers": 24, "architectures": None, "auto_map": {}}],
)
@torch.no_grad()
def test_exhubert_matches_reference_implementation(tmp_path, config_overrides):
    directory = tiny_models.save_exhubert(tmp_path / "model", **config_overrides)
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    weights = {name.removeprefix("hubert."): weight for name, weight in weights.items()}
    config = hf.HubertConfig(**tiny_models.WAVEFORM | {"num_hidden_layers": 48}, **tiny_models.PRE_NORM)
    hubert = hf.HubertModel(config).eval()
    assert not hubert.load_state_dict(weights, strict=False).missing_keys
    for clip, actual in zip(CLIPS, extract_vectors(SpeechEncoder(str(directory)), CLIPS), strict=True):
        waveform = torch.from_numpy((clip - clip.mean()) / np.sqrt(clip.var() + 1e-7))[None]
        hidden_states = hubert(waveform, output_hidden_states=True).hidden_states[0]
        block_outputs = []
        for index, block in enumerate(hubert.encoder.layers):
            gate = f"encoder.layers.{index}.gate_bb_linear"
            hidden_states = block(hidden_states) @ weights[f"{gate}.weight"].T + weights[f"{gate}.bias"]
            if index % 2:
                hidden_states = hidden_states + block_outputs[-1]
            block_outputs.append(hidden_states)
        assert actual.shape == (49, 32)
        np.testing.assert_allclose(actual[7], block_outputs[6][0].mean(0), atol=1e-4)
        np.testing.assert_allclose(actual[-1], hubert.encoder.layer_norm(hidden_states)[0].mean(0), atol=1e-4)


@torch.no_grad()
def test_exhubert_without_gates_matches_auto_model(tiny):
    model = tiny("exhubert")
    network = hf.AutoModel.from_pretrained(model, trust_remote_code=False).eval()
    ungated = extract_vectors(SpeechEncoder(model, gates=False), CLIPS)
    for clip, actual in zip(CLIPS, ungated, strict=True):
        inputs = hf.Wav2Vec2FeatureExtractor()(clip, sampling_rate=16_000, return_tensors="pt")
        np.testing.assert_allclose(actual, compute_layer_means(network(**inputs, output_hidden_states=True)), atol=2e-4)
    assert np.abs(ungated[0][-1] - extract_vectors(SpeechEncoder(model), CLIPS[:1])[0][-1]).max() > 0.1


def test_cache_key_omits_default_gates(tiny):
    gated = SpeechEncoder(tiny("exhubert")).get_cache_key_fields(Cache())["settings"]
    ungated = SpeechEncoder(tiny("exhubert"), gates=False).get_cache_key_fields(Cache())["settings"]
    assert gated == {"full_window": False, "precision": "auto"}
    assert ungated == gated | {"gates": False}


def test_wav2vec2_without_vocabulary_loads(tiny, tmp_path):
    model = shutil.copytree(tiny("wav2vec2-emotion"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config |= {"vocab_size": None, "architectures": ["Wav2Vec2ForSpeechClassification"]}
    (model / "config.json").write_text(json.dumps(config))
    expected = extract_vectors(SpeechEncoder(tiny("wav2vec2-emotion")), CLIPS)
    np.testing.assert_array_equal(extract_vectors(SpeechEncoder(str(model)), CLIPS), expected)


def test_deberta_with_only_sentencepiece_model_loads(tmp_path):
    tokenizer_model = io.BytesIO()
    special_tokens = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    special_tokens |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:3] * 9),
        model_writer=tokenizer_model,
        vocab_size=15,
        minloglevel=2,
        **special_tokens,
    )
    hf.DebertaV2Model(hf.DebertaV2Config(**tiny_models.SIZE, vocab_size=20)).save_pretrained("model")
    (tmp_path / "model/spm.model").write_bytes(tokenizer_model.getvalue())
    good, bad = extract_vectors(TextEncoder("model"), ["good", "bad"])
    assert np.abs(good - bad).max() > 0.01


@pytest.mark.parametrize(
    "name", ["sentiment", *mark_slow("distilbert/distilbert-base-uncased-finetuned-sst-2-english")]
)
def test_text_classifier_matches_transformers_pipeline(tiny, name):
    model = name if "/" in name else tiny(name)
    classifier = TextClassifier(model, precision="full")
    pipeline = hf.pipeline("text-classification", model, top_k=None, device="cpu")
    for text, actual in zip(TEXTS, extract_vectors(classifier, TEXTS), strict=True):
        expected = {result["label"]: result["score"] for result in pipeline([text])[0]}
        assert dict(zip(classifier.column_names(), actual, strict=True)) == pytest.approx(expected, abs=1e-4)


def test_text_classifier_without_trained_head_raises(tiny):
    with pytest.raises(InputError, match=r"classifier\.bias"):
        extract_vectors(TextClassifier(tiny("bert")), TEXTS)
