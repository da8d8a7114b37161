"""Large published encoders, compared with transformers on real recordings and texts. ``-s`` prints the errors."""

import os
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from helpers import DEVICE
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.io.audio.decoding import decode_audio

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("AFFECTNET_TEST_LARGE_MODELS"),
        reason="AFFECTNET_TEST_LARGE_MODELS=1 allows 3 GB of downloads",
    ),
]
W2V_BERT, MODERNBERT = "facebook/w2v-bert-2.0", "answerdotai/ModernBERT-base"


class Reference(NamedTuple):
    """Inputs of unequal length, and the ``vectors`` that transformers computes for each input alone."""

    encoder_class: type
    model: str
    inputs: list
    vectors: np.ndarray


def compute_layer_means(output, attention_mask):
    layers = [*output.hidden_states[:-1], output.last_hidden_state]
    return torch.stack([layer[attention_mask.bool()].mean(0) for layer in layers]).numpy()


@pytest.fixture(scope="module", params=[W2V_BERT, MODERNBERT])
def reference(request, corpora):
    model = request.param
    if model == W2V_BERT:
        encoder_class = SpeechEncoder
        inputs = [decode_audio(path) for path in sorted((corpora / "emodb/wav").iterdir())[::70]]
        preprocessor = hf.AutoFeatureExtractor.from_pretrained(model)
        batches = [preprocessor(clip, sampling_rate=16_000, return_tensors="pt") for clip in inputs]
    else:
        encoder_class = TextEncoder
        texts = pd.read_csv(corpora / "meld/dev_sent_emo.csv")["Utterance"].tolist()
        # Most ModernBERT blocks attend to a window of 128 tokens, which only a long text exceeds.
        inputs = [*texts[::25], " ".join(texts[:35]), ""]
        tokenizer = hf.AutoTokenizer.from_pretrained(model)
        batches = [tokenizer(text, return_tensors="pt") for text in inputs]
        assert 256 < batches[-2].input_ids.shape[1] <= 512
    network = hf.AutoModel.from_pretrained(model, dtype=torch.float32).eval()
    with torch.no_grad():
        vectors = [
            compute_layer_means(network(**batch, output_hidden_states=True), batch.attention_mask) for batch in batches
        ]
    return Reference(encoder_class, model, inputs, np.stack(vectors))


def extract_vectors(encoder, inputs):
    encoder.load(DEVICE)
    return np.stack(encoder.extract(inputs))


def compute_relative_errors(actual, expected):
    """Return the relative Euclidean error [inputs, layers] of each vector."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=2) / np.linalg.norm(expected, axis=2)
    print(f"\n{actual.shape}: mean {errors.mean():.2g}, max {errors.max():.2g}")
    return errors


@pytest.mark.parametrize("layer", [0, 7, "all"])
def test_batched_layers_match_transformers(reference, layer):
    expected = reference.vectors if layer == "all" else reference.vectors[:, : layer + 1]
    actual = extract_vectors(reference.encoder_class(reference.model, layer, precision="full"), reference.inputs)
    assert compute_relative_errors(actual, expected).max() < 1e-4


def test_default_precision_is_close_to_float32(reference):
    actual = extract_vectors(reference.encoder_class(reference.model), reference.inputs)
    errors = compute_relative_errors(actual, reference.vectors)
    assert errors.mean() < 0.02
    # From layer 16 up, ModernBERT has a massive activation that is sensitive to rounding, also in transformers.
    assert errors.max() < (0.3 if reference.model == MODERNBERT else 0.1)


def test_half_precision_changes_few_modernbert_predictions(corpora):
    rows = pd.read_csv(corpora / "meld/dev_sent_emo.csv")
    full = extract_vectors(TextEncoder(MODERNBERT, precision="full"), list(rows["Utterance"]))
    half = extract_vectors(TextEncoder(MODERNBERT, precision="half"), list(rows["Utterance"]))
    print(f"{(compute_relative_errors(half, full).max(1) > 0.05).sum()} texts have a layer with an error over 5%")
    for layer in (16, 22):
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
        probe.fit(full[::2, layer], rows["Emotion"][::2])
        is_changed = probe.predict(half[1::2, layer]) != probe.predict(full[1::2, layer])
        print(f"Layer {layer}: {is_changed.sum()} of {is_changed.size} predictions change")
        assert is_changed.mean() < 0.03
