"""TrainableEncoder against unmodified transformers models that encode one input at a time."""

import json
import pickle
import shutil

import numpy as np
import pytest
import tiny_models
import torch
import transformers as hf
from adapter_reference import compute_reference_layers, merge_adapters
from helpers import DEVICE, make_tone
from safetensors.torch import load_file, save_file

from affectnet.errors import InputError
from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.features.pipeline.config import requires_end_to_end
from affectnet.features.text_encoder import BLOCK_PATHS
from affectnet.io.cache import Cache
from affectnet.io.pretrained import TRUNCATION_KEY
from affectnet.models.end_to_end import encoders
from affectnet.models.end_to_end.encoders import TrainableEncoder
from affectnet.runtime.tensors import PaddedSequences

CLIPS = [
    make_tone(200 + size / 50)[:size] + np.random.default_rng(size).normal(0, 0.05, size).astype("f")
    for size in (5000, 7680, 3333)
]
TEXTS = ["good day", "", "very very bad day very bad good day"]
TEXT_MODELS = [*tiny_models.TEXT, *tiny_models.TEXT_VARIANTS]
QUICK_MODELS = ["whisper", "wavlm", "bert"]
MODELS = [
    pytest.param(name, marks=[] if name in QUICK_MODELS else [pytest.mark.slow])
    for name in (*tiny_models.SPEECH, *TEXT_MODELS)
]


@pytest.fixture
def create_feature(tiny):
    return lambda name, **options: (TextEncoder if name in TEXT_MODELS else SpeechEncoder)(tiny(name), **options)


def get_inputs(feature):
    return TEXTS if isinstance(feature, TextEncoder) else CLIPS


def create_batch(feature, inputs=None):
    inputs = inputs or get_inputs(feature)
    if isinstance(feature, TextEncoder):
        inputs = hf.AutoTokenizer.from_pretrained(feature.model)(inputs).input_ids
    return PaddedSequences.from_sequences([torch.tensor(values, device=DEVICE) for values in inputs])


def compute_layer_means(encoder, batch):
    """Return the mean [inputs, layers, width] of each selected layer."""
    frozen = encoder.encode_frozen(batch)
    assert frozen.values.shape[1:] == (max(frozen.lengths), encoder.frozen_layer_count, encoder.width)
    assert not frozen.values[~frozen.create_mask()].any()
    layers = torch.stack(encoder(frozen), dim=2)
    assert layers.shape[2] == encoder.layer_count
    assert layers.isfinite().all()
    return torch.stack([row[:length].mean(0) for row, length in zip(layers, frozen.lengths, strict=True)]).cpu()


def load_reference(feature):
    """Return the unmodified network and its blocks."""
    network = hf.AutoModel.from_pretrained(feature.model).eval()
    return network, network.get_submodule(BLOCK_PATHS.get(network.config.model_type, "encoder.layers"))


def compute_reference_means(feature, network):
    return torch.stack([compute_reference_layers(feature.model, network, item) for item in get_inputs(feature)])


def get_trained_parameters(encoder):
    return {name: weight for name, weight in encoder.named_parameters() if weight.requires_grad}


def compute_loss(means):
    return (means * torch.randn(means.shape, generator=torch.Generator().manual_seed(0))).sum()


@pytest.mark.parametrize("trainable_layers", [1, "all"])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_transformers(create_feature, name, trainable_layers):
    feature = create_feature(name, trainable_layers=trainable_layers)
    encoder = TrainableEncoder(feature).to(DEVICE).eval()
    network, blocks = load_reference(feature)
    actual, expected = compute_layer_means(encoder, create_batch(feature)), compute_reference_means(feature, network)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)

    compute_loss(actual).backward()
    compute_loss(expected).backward()
    trained_blocks = torch.nn.ModuleList(list(blocks)[-encoder.block_count :])
    expected_gradients = {
        f"blocks.{path}": weight.grad
        for path, weight in trained_blocks.named_parameters()
        if "rel_attn_embed" not in path
    }
    gradients = {path: weight.grad.cpu() for path, weight in get_trained_parameters(encoder).items()}
    torch.testing.assert_close(gradients, expected_gradients, atol=2e-3, rtol=2e-3)
    assert encoder.block_parameter_count == sum(gradient.numel() for gradient in gradients.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_lora_matches_transformers_with_merged_adapters(create_feature, name):
    feature = create_feature(name, trainable_layers=1)
    encoder, batch = TrainableEncoder(feature, lora_rank=4).to(DEVICE).eval(), create_batch(feature)
    network, blocks = load_reference(feature)
    pretrained_means = compute_reference_means(feature, network)
    torch.testing.assert_close(compute_layer_means(encoder, batch), pretrained_means, atol=2e-4, rtol=1e-4)

    torch.manual_seed(0)
    adapters = {}
    for path, weight in get_trained_parameters(encoder).items():
        linear_path, matrix = path.removeprefix("blocks.").removesuffix(".default.weight").split(".lora_")
        adapters[f"{linear_path}.{'down' if matrix == 'A' else 'up'}"] = weight.data.normal_(0, 0.1)
    merge_adapters(adapters, blocks[1:])
    actual = compute_layer_means(encoder, batch)
    torch.testing.assert_close(actual, compute_reference_means(feature, network), atol=2e-4, rtol=1e-4)

    compute_loss(actual).backward()
    assert len(get_trained_parameters(encoder)) == len(adapters) >= 6
    assert all(weight.grad.any() for weight in get_trained_parameters(encoder).values())


@pytest.mark.parametrize(
    ("name", "layer", "trainable_layers", "selection"),
    [
        ("whisper", "all", 0, slice(None)),
        ("whisper", "last", 0, slice(2, 3)),
        ("whisper", 2, 1, slice(2, 3)),
        ("whisper", 1, "all", slice(1, 2)),
        ("whisper", 0, "all", slice(0, 1)),
        ("wavlm", "last", 1, slice(2, 3)),
        pytest.param("w2v-bert", 1, 1, slice(1, 2), marks=pytest.mark.slow),
        pytest.param("exhubert", 6, 3, slice(6, 7), marks=pytest.mark.slow),
        pytest.param("distilbert", 1, 1, slice(1, 2), marks=pytest.mark.slow),
        pytest.param("mpnet", "all", 0, slice(None), marks=pytest.mark.slow),
    ],
)
def test_untrained_encoder_matches_frozen_feature(create_feature, name, layer, trainable_layers, selection):
    feature = create_feature(name, layer=layer, trainable_layers=trainable_layers)
    inputs = TEXTS if name in TEXT_MODELS else [*CLIPS, CLIPS[0][:100]]
    actual = compute_layer_means(TrainableEncoder(feature).to(DEVICE).eval(), create_batch(feature, inputs))
    feature.load(DEVICE)
    np.testing.assert_allclose(actual.detach(), np.stack(feature.extract(inputs))[:, selection], atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_training_step_under_autocast_keeps_frozen_stage_deterministic(create_feature, name):
    feature = create_feature(name, trainable_layers=1)
    with torch.inference_mode():
        encoder = TrainableEncoder(feature)
    encoder, batch = pickle.loads(pickle.dumps(encoder)).to(DEVICE), create_batch(feature)
    expected = compute_layer_means(encoder.eval(), batch)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(compute_layer_means(encoder, batch).float(), expected, atol=0.15, rtol=0.05)
        frozen = encoder.encode_frozen(batch)
        assert torch.equal(encoder.train().encode_frozen(batch).values, frozen.values)
        loss = compute_loss(compute_layer_means(encoder, batch))
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in get_trained_parameters(encoder).values())


@pytest.mark.parametrize("name", ["whisper", "wavlm"])
def test_frames_do_not_depend_on_batch(create_feature, name):
    encoder = TrainableEncoder(create_feature(name, trainable_layers=1)).eval()
    generator = torch.Generator().manual_seed(0)
    for _ in range(5):
        lengths = (2 ** (13 * torch.rand(3, generator=generator))).int().tolist()
        clips = [torch.randn(length, generator=generator) for length in lengths]
        batched = encoder(encoder.encode_frozen(PaddedSequences.from_sequences(clips)))[-1]
        for clip, frames in zip(clips, batched, strict=True):
            alone = encoder(encoder.encode_frozen(PaddedSequences.from_sequences([clip])))[-1][0]
            torch.testing.assert_close(frames[: encoder.count_positions(len(clip))], alone, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["whisper", "bert"])
def test_blocks_skip_padding_on_cpu(create_feature, name):
    feature = create_feature(name, trainable_layers=1)
    encoder, batch, input_shapes = TrainableEncoder(feature), create_batch(feature), []
    for block in (*encoder.frozen_blocks, *encoder.blocks):
        block.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape))
    frozen = encoder.encode_frozen(batch._replace(values=batch.values.cpu()))
    encoder(frozen)
    assert input_shapes == [(1, sum(frozen.lengths), encoder.width)] * 2


@pytest.mark.parametrize("name", ["wavlm", "bert"])
def test_recomputed_activations_give_same_gradients_with_dropout(create_feature, monkeypatch, name):
    feature = create_feature(name, trainable_layers="all")
    encoder, block_calls = TrainableEncoder(feature).to(DEVICE), []
    encoder.blocks[0].register_forward_pre_hook(lambda *_: block_calls.append(None))

    def compute_gradients():
        torch.manual_seed(0)
        loss = compute_loss(compute_layer_means(encoder, create_batch(feature)))
        return torch.autograd.grad(loss, list(get_trained_parameters(encoder).values()))

    expected = compute_gradients()
    assert len(block_calls) == 1
    monkeypatch.setattr(encoders, "MAX_ACTIVATION_BYTES", 1)
    monkeypatch.setattr(encoders, "MAX_ACTIVATION_CUDA_FRACTION", 0)
    torch.testing.assert_close(compute_gradients(), expected)
    assert len(block_calls) == 3


@pytest.mark.parametrize("lora_rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_clone_shares_frozen_tensors_and_resets_trained_ones(create_feature, lora_rank):
    feature = create_feature("whisper", trainable_layers=1)
    encoder, batch = TrainableEncoder(feature, lora_rank).to(DEVICE).eval(), create_batch(feature)
    pretrained_means = compute_layer_means(encoder, batch)
    for weight in get_trained_parameters(encoder).values():
        weight.data += torch.randn_like(weight)
    clone = encoder.clone_untrained()
    torch.testing.assert_close(compute_layer_means(clone, batch), pretrained_means)
    assert not torch.allclose(compute_layer_means(encoder, batch), pretrained_means, atol=0.01)
    for original, cloned in zip(encoder.double().parameters(), clone.double().parameters(), strict=True):
        assert (original.data_ptr() != cloned.data_ptr()) == original.requires_grad == cloned.requires_grad


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in (*tiny_models.SPEECH, *TEXT_MODELS) if name != "w2v-bert"])
def test_onnx_graph_accepts_other_lengths(create_feature, name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    feature = create_feature(name, trainable_layers=1)
    encoder, batch = TrainableEncoder(feature).eval().requires_grad_(False), create_batch(feature)
    inputs = [row[:length].cpu() for row, length in zip(*batch, strict=True)]
    expected = compute_layer_means(encoder, PaddedSequences.from_sequences(inputs))
    encoder.forward = encoder.forward_for_tracing
    options = {"dynamo": False, "input_names": ["values"], "dynamic_axes": {"values": [0]}}
    torch.onnx.export(encoder, (inputs[0],), str(tmp_path / "encoder.onnx"), **options)
    session = onnxruntime.InferenceSession(tmp_path / "encoder.onnx")
    actual = [np.concatenate(session.run(None, {"values": values.numpy()})).mean(1) for values in inputs]
    np.testing.assert_allclose(actual, expected, atol=5e-4)


@pytest.mark.parametrize("name", ["bert", pytest.param("distilbert", marks=pytest.mark.slow)])
def test_truncated_encoder_loads_only_up_to_its_layer(tiny, tmp_path, name):
    directory = shutil.copytree(tiny(name), tmp_path / "truncated")
    weights = load_file(directory / "model.safetensors")
    save_file({key: weight for key, weight in weights.items() if ".layer.1." not in key}, tmp_path / "weights")
    (tmp_path / "weights").replace(directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {TRUNCATION_KEY: {"blocks": 1, "was_large": False}}))

    feature, original = TextEncoder(str(directory), layer=1, trainable_layers="all"), TextEncoder(tiny(name))
    actual = compute_layer_means(TrainableEncoder(feature).to(DEVICE).eval(), create_batch(feature))
    expected = compute_reference_means(original, load_reference(original)[0])[:, 1:2]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    with pytest.raises(InputError, match="truncated at layer 1"):
        TrainableEncoder(TextEncoder(str(directory), trainable_layers=1))


def test_training_arguments_do_not_change_cache_key(tiny):
    feature = TextEncoder(tiny("bert"), trainable_layers="all", max_frames_gb=1, context_turns=3)
    assert feature.get_cache_key_fields(Cache())["settings"] == {"max_tokens": 512, "precision": "auto"}


def test_requires_end_to_end_for_trainable_layers_or_context_turns():
    features = [SpeechEncoder("a", trainable_layers="all"), TextEncoder("a", context_turns=1), TextEncoder("a")]
    assert list(map(requires_end_to_end, features)) == [True, True, False]


def test_invalid_arguments_raise_input_error(tiny):
    with pytest.raises(InputError, match=r"full_window.*trainable_layers=1"):
        SpeechEncoder(tiny("whisper"), full_window=True, trainable_layers=1)
    with pytest.raises(InputError, match=r"unpadded clips. Remove full_window"):
        TrainableEncoder(SpeechEncoder(tiny("whisper"), full_window=True))
    with pytest.raises(InputError, match=r"trainable_layers.*-1"):
        TextEncoder(tiny("bert"), trainable_layers=-1)
    with pytest.raises(InputError, match=r"trainable_layers cannot be 'al'"):
        TextEncoder(tiny("bert"), trainable_layers="al")
    with pytest.raises(InputError, match=r"context_turns.*-1"):
        TextEncoder(tiny("bert"), context_turns=-1)
    with pytest.raises(InputError, match=r"has no layer 3. Choose 0 to 2"):
        TrainableEncoder(TextEncoder(tiny("bert"), layer=3))
    with pytest.raises(InputError, match=r"has 1 blocks up to the chosen layer.*Lower that"):
        TrainableEncoder(TextEncoder(tiny("bert"), layer=1, trainable_layers=2))
    with pytest.raises(InputError, match=r"llama model, which cannot be fine-tuned.*roberta"):
        TrainableEncoder(TextEncoder(tiny("chat"), trainable_layers=1))
