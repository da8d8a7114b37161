"""A reference for fine-tuned encoders: unmodified transformers models with the adapters merged into their weights."""

import math

import torch
import transformers as hf

WHISPER_SAMPLES_PER_FRAME = 320


def merge_adapters(adapters, blocks):
    """Add each LoRA adapter's product ``up @ down`` to the weight of its module in ``blocks``."""
    for name in (key.removesuffix(".up") for key in adapters if key.endswith(".up")):
        blocks.get_submodule(name).weight.data += (adapters[f"{name}.up"] @ adapters[f"{name}.down"]).detach().cpu()


def compute_reference_layers(model_path, network, text_or_clip):
    """Return the mean-pooled hidden states [layers, width] of ``network`` for one input."""
    frame_count = None
    if isinstance(text_or_clip, str):
        input_ids = hf.AutoTokenizer.from_pretrained(model_path)(text_or_clip, return_tensors="pt").input_ids
        output = network(input_ids, output_hidden_states=True)
    elif network.config.model_type == "whisper":
        frame_count, encoder = math.ceil(text_or_clip.size / WHISPER_SAMPLES_PER_FRAME), network.encoder
        encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = frame_count
        max_length = frame_count * WHISPER_SAMPLES_PER_FRAME
        inputs = hf.WhisperFeatureExtractor()(
            text_or_clip, sampling_rate=16_000, return_tensors="pt", max_length=max_length
        )
        output = encoder(inputs.input_features, output_hidden_states=True)
    else:
        feature_extractor = hf.AutoFeatureExtractor.from_pretrained(model_path)
        inputs = feature_extractor(text_or_clip, sampling_rate=16_000, return_tensors="pt")
        if network.config.model_type == "wav2vec2-bert":
            frame_count = int(inputs.attention_mask.sum())
        output = network(**inputs, output_hidden_states=True)
    hidden_states = (*output.hidden_states[:-1], output.last_hidden_state)
    return torch.stack([states[0, :frame_count].mean(0) for states in hidden_states])
