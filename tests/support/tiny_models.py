"""Tiny, randomly initialised models of each supported architecture."""

import json

import safetensors.torch
import torch
import transformers as hf

from affectnet.derive.demucs import SOURCES, load_hdemucs_class

SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
WAVEFORM = SIZE | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
PRE_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
WHISPER = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "day", "very", "none"]

SPEECH = {
    "wav2vec2": lambda: hf.Wav2Vec2Config(**WAVEFORM),
    "wav2vec2-pre-norm": lambda: hf.Wav2Vec2Config(**WAVEFORM, **PRE_NORM),
    "hubert": lambda: hf.HubertConfig(**WAVEFORM),
    "hubert-batch-norm": lambda: hf.HubertConfig(**WAVEFORM, conv_pos_batch_norm=True),
    "wavlm": lambda: hf.WavLMConfig(**WAVEFORM),
    "wavlm-pre-norm": lambda: hf.WavLMConfig(**WAVEFORM, **PRE_NORM),
    "data2vec": lambda: hf.Data2VecAudioConfig(**WAVEFORM | {"num_conv_pos_embeddings": 3}),
    "w2v-bert": lambda: hf.Wav2Vec2BertConfig(**SIZE),
    "whisper": lambda: hf.WhisperConfig(**WHISPER, encoder_attention_heads=2, decoder_attention_heads=2),
}
TEXT = {
    "bert": lambda: hf.BertConfig(**SIZE, vocab_size=len(WORDS), max_position_embeddings=64),
    "deberta-v1": lambda: hf.DebertaConfig(**SIZE, vocab_size=len(WORDS), relative_attention=True),
    "xlm-roberta": lambda: hf.XLMRobertaConfig(**SIZE, vocab_size=len(WORDS), pad_token_id=0),
    "deberta": lambda: hf.DebertaV2Config(**SIZE, vocab_size=len(WORDS), relative_attention=True),
    "modernbert": lambda: hf.ModernBertConfig(
        **SIZE, vocab_size=len(WORDS), pad_token_id=0, bos_token_id=2, cls_token_id=2, eos_token_id=3, sep_token_id=3
    ),
}
# Less common architectures and settings, which only slow tests load.
TEXT_VARIANTS = {
    "distilbert": lambda: hf.DistilBertConfig(dim=32, n_layers=2, n_heads=2, hidden_dim=32, vocab_size=len(WORDS)),
    "electra": lambda: hf.ElectraConfig(**SIZE, vocab_size=len(WORDS), embedding_size=16),
    "camembert": lambda: hf.CamembertConfig(**SIZE, vocab_size=len(WORDS), pad_token_id=0),
    "mpnet": lambda: hf.MPNetConfig(**SIZE, vocab_size=len(WORDS)),
    "deberta-convolution": lambda: hf.DebertaV2Config.from_dict(
        TEXT["deberta"]().to_dict() | {"pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3}
    ),
    "modernbert-short-window": lambda: hf.ModernBertConfig.from_dict(
        TEXT["modernbert"]().to_dict() | {"local_attention": 4}
    ),
}

SENTIMENTS = {0: "negative", 1: "neutral", 2: "positive"}
# Encoders are usually published with a task head.
MODELS_WITH_HEADS = {
    "sentiment": lambda: hf.BertForSequenceClassification(
        hf.BertConfig(**SIZE, vocab_size=len(WORDS), id2label=SENTIMENTS)
    ),
    "modernbert-masked": lambda: hf.ModernBertForMaskedLM(TEXT["modernbert"]()),
    "xls-r": lambda: hf.Wav2Vec2ForPreTraining(SPEECH["wav2vec2-pre-norm"]()),
    "wav2vec2-emotion": lambda: hf.Wav2Vec2ForSequenceClassification(SPEECH["wav2vec2-pre-norm"]()),
}


def save_exhubert(directory, **config_overrides):
    """Save ExHuBERT in its published layout: 48 gated blocks, and a config that refers to remote code."""
    torch.manual_seed(0)
    hubert = hf.HubertForSequenceClassification(hf.HubertConfig(**WAVEFORM | {"num_hidden_layers": 48}, **PRE_NORM))
    weights = {name: weight + 0.05 * torch.randn_like(weight) for name, weight in hubert.state_dict().items()}
    for block in range(48):
        gate = torch.nn.Linear(32, 32).state_dict()
        weights |= {f"hubert.encoder.layers.{block}.gate_bb_linear.{name}": weight for name, weight in gate.items()}
    directory.mkdir()
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    remote_code = {
        "architectures": ["ExHuBERT"],
        "auto_map": {"AutoModelForAudioClassification": "ExHuBERT_model.ExHuBERT"},
    }
    config = hubert.config.to_dict() | remote_code | config_overrides
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def save_demucs(path):
    torch.manual_seed(0)
    torch.save(load_hdemucs_class()(SOURCES, channels=4).state_dict(), path)
    return path


def save_transcriber(directory):
    """Save a Whisper model with three languages, and with the decoder prompts of OpenAI's configs."""
    languages, tasks = ["<|en|>", "<|de|>", "<|fi|>"], ["translate", "transcribe"]
    special_tokens = ["<|endoftext|>", "<|startoftranscript|>", *languages, *(f"<|{task}|>" for task in tasks)]
    ids = {token: index for index, token in enumerate([*"abcdef", *special_tokens, "<|nospeech|>", "<|notimestamps|>"])}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 6) | {"decoder_start_token_id": 7}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = hf.WhisperConfig(**WHISPER, **heads, **tokens, vocab_size=len(ids), max_target_positions=8)
    config.forced_decoder_ids = [[1, ids["<|en|>"]], [2, ids["<|transcribe|>"]], [3, ids["<|notimestamps|>"]]]
    torch.manual_seed(0)
    hf.WhisperForConditionalGeneration(config).save_pretrained(directory)
    generation_config = tokens | {
        "is_multilingual": True,
        "lang_to_id": {name: ids[name] for name in languages},
        "task_to_id": {name: ids[f"<|{name}|>"] for name in tasks},
        "no_timestamps_token_id": ids["<|notimestamps|>"],
        "forced_decoder_ids": [[1, None], [2, ids["<|transcribe|>"]]],
        "return_timestamps": False,
    }
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    hf.WhisperTokenizer(vocab=ids, merges=[]).save_pretrained(directory)
    hf.WhisperFeatureExtractor().save_pretrained(directory)
    return directory


def save_chat(directory):
    """Save a chat model whose reasoning delimiters are special tokens."""
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = hf.BertTokenizer(vocab=vocabulary, eos_token="[SEP]", extra_special_tokens=["[THINK]", "[/THINK]"])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} [CLS] {% endfor %}"
    tokenizer.save_pretrained(directory)
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZE, vocab_size=len(tokenizer), eos_token_id=3)).save_pretrained(directory)
    return directory


def save_model(name, directory):
    """Save the model ``name`` with its tokenizer or feature extractor, and return its path."""
    save_functions = {
        "exhubert": save_exhubert,
        "demucs": save_demucs,
        "transcriber": save_transcriber,
        "chat": save_chat,
    }
    if name in save_functions:
        return save_functions[name](directory)
    torch.manual_seed(0)
    model = (
        MODELS_WITH_HEADS[name]()
        if name in MODELS_WITH_HEADS
        else hf.AutoModel.from_config((SPEECH | TEXT | TEXT_VARIANTS)[name]())
    )
    with torch.no_grad():
        # Zero biases and identity norms would hide any effect of padding.
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(directory)
    if model.main_input_name == "input_ids":
        preprocessor = hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    else:
        extractor_classes = {"whisper": hf.WhisperFeatureExtractor, "w2v-bert": hf.SeamlessM4TFeatureExtractor}
        preprocessor = extractor_classes.get(name, hf.Wav2Vec2FeatureExtractor)()
    preprocessor.save_pretrained(directory)
    return directory
