"""Downloading and loading of pretrained models, against a mock hub."""

import json
import shutil
import threading
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from helpers import make_tone
from hub_server import HubServer

from affectnet.derive import Rewrite, Trankit, Whisper
from affectnet.errors import InputError
from affectnet.features import SpeechEncoder, TextClassifier, TextEncoder
from affectnet.io.cache import Cache
from affectnet.io.downloads import find_optional_file
from affectnet.io.pretrained import load_tokenizer

MODEL = "someone/model"
OPERATION_FACTORIES = {
    "bert": lambda: TextEncoder(MODEL),
    "sentiment": lambda: TextClassifier(MODEL),
    "wav2vec2": lambda: SpeechEncoder(MODEL),
    "exhubert": lambda: SpeechEncoder(MODEL),
    "transcriber": lambda: Whisper(MODEL),
    "chat": lambda: Rewrite(MODEL, "correct"),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HubServer(monkeypatch, tmp_path / "downloads") as server:
        yield server


def load_operation(operation):
    operation.get_cache_key_fields(Cache())
    operation.load(torch.device("cpu"))
    return operation


def delete_cached_file(hub, pattern):
    """Delete a file's link and blob from the download cache, and return its name."""
    (path,) = hub.cache_directory.glob(f"*/snapshots/*/{pattern}")
    path.resolve().unlink()
    path.unlink()
    return path.name


def delete_cached_file_lists(hub):
    for directory in [*hub.cache_directory.glob("*/trees"), *hub.cache_directory.glob("*/.no_exist")]:
        shutil.rmtree(directory)


@pytest.mark.parametrize("download_method", ["affectnet", "hf download", "copied"])
@pytest.mark.parametrize("architecture", OPERATION_FACTORIES)
def test_cached_model_loads_without_requests(hub, tiny, architecture, download_method):
    hub.repositories[MODEL] = tiny(architecture)
    if download_method == "affectnet":
        load_operation(OPERATION_FACTORIES[architecture]())
    else:
        huggingface_hub.snapshot_download(MODEL)
    if download_method == "copied":
        delete_cached_file_lists(hub)
    hub.stop_responding()
    load_operation(OPERATION_FACTORIES[architecture]())
    assert not hub.requests


def test_model_cached_by_transformers_loads_without_requests(hub, tiny):
    hub.repositories[MODEL] = tiny("bert")
    hf.AutoModel.from_pretrained(MODEL)
    hf.AutoTokenizer.from_pretrained(MODEL)
    hub.stop_responding()
    actual = load_operation(TextEncoder(MODEL)).extract(["good day"])
    assert not hub.requests
    np.testing.assert_array_equal(actual, load_operation(TextEncoder(tiny("bert"))).extract(["good day"]))


@pytest.mark.parametrize("has_file_list", [True, False])
@pytest.mark.parametrize(
    ("architecture", "file_name"),
    [
        ("bert", "model.safetensors"),
        ("bert", "tokenizer.json"),
        ("bert", "tokenizer_config.json"),
        ("wav2vec2", "preprocessor_config.json"),
        ("chat", "generation_config.json"),
        ("chat", "chat_template.jinja"),
    ],
)
def test_partial_download_is_completed(hub, tiny, architecture, file_name, has_file_list):
    hub.repositories[MODEL] = tiny(architecture)
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=file_name)
    if not has_file_list:
        delete_cached_file_lists(hub)
    hub.pop_downloaded_files()
    load_operation(OPERATION_FACTORIES[architecture]())
    assert hub.pop_downloaded_files() == [file_name]


@pytest.mark.parametrize("file_name", ["model.safetensors", "tokenizer_config.json"])
def test_partial_download_raises_in_offline_mode(hub, tiny, monkeypatch, file_name):
    hub.repositories[MODEL] = tiny("bert")
    load_operation(TextEncoder(MODEL))
    delete_cached_file(hub, file_name)
    hub.stop_responding()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=MODEL):
        load_operation(TextEncoder(MODEL))
    assert not hub.requests


def test_missing_shard_is_downloaded(hub, tiny):
    hf.AutoModel.from_pretrained(tiny("wav2vec2")).save_pretrained("shards", max_shard_size="50KB")
    shutil.copy(Path(tiny("wav2vec2"), "preprocessor_config.json"), "shards")
    hub.repositories[MODEL] = "shards"
    expected = load_operation(SpeechEncoder(MODEL)).extract([make_tone()])
    shard_name = delete_cached_file(hub, "model-00002-*")
    hub.pop_downloaded_files()
    np.testing.assert_array_equal(load_operation(SpeechEncoder(MODEL)).extract([make_tone()]), expected)
    assert hub.pop_downloaded_files() == [shard_name]


def test_pickled_weights_are_downloaded_once_without_conversion(hub, tiny, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    directory = hub.repositories[MODEL] = shutil.copytree(tiny("bert"), Path("pickled"))
    torch.save(safetensors.torch.load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    load_operation(TextEncoder(MODEL))
    assert not [thread for thread in threading.enumerate() if "conversion" in thread.name]
    assert f"GET /api/models/{MODEL}" not in hub.requests  # A conversion starts with this request.
    assert sorted(hub.pop_downloaded_files()) == sorted(path.name for path in directory.iterdir())
    hub.stop_responding()
    load_operation(TextEncoder(MODEL))
    assert not hub.requests


def test_model_card_is_available_offline(hub, tiny):
    directory = hub.repositories[MODEL] = shutil.copytree(tiny("bert"), Path("documented"))
    (directory / "README.md").write_text("card")
    commit = load_operation(TextEncoder(MODEL)).commit
    hub.stop_responding()
    assert find_optional_file(MODEL, commit, "README.md").read_text() == "card"
    assert find_optional_file(MODEL, commit, "LICENSE") is None
    assert not hub.requests


def test_tokenizer_class_selected_by_name_is_stable_after_download(hub, tiny, monkeypatch):
    monkeypatch.setattr(hf.models.auto.tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", [MODEL])
    hub.repositories[MODEL] = tiny("bert")
    assert [type(load_tokenizer(MODEL, None)) for _ in range(2)] == [hf.TokenizersBackend] * 2


def test_cached_trankit_files_are_staged_without_requests(hub, tiny, tmp_path):
    archive_path = Path("weights/models/v1.0.0/xlm-roberta-base/finnish.zip")
    archive_path.parent.mkdir(parents=True)
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.writestr("finnish.tagger.mdl", "")
    hub.repositories |= {MODEL: "weights", "someone/encoder": tiny("xlm-roberta")}
    for directory in (tmp_path / "online", tmp_path / "offline"):
        directory.mkdir()
        parser = Trankit("finnish", MODEL, "someone/encoder")
        parser.get_cache_key_fields(Cache())
        parser._stage_model_files(directory)
        assert (directory / "xlm-roberta-base/model.safetensors").is_file()
        assert (directory / "weights/xlm-roberta-base/finnish/finnish.tagger.mdl").is_file()
        assert not (hub.is_offline and hub.requests)
        hub.stop_responding()


def test_fine_tuned_whisper_key_needs_no_hub_or_files(hub, tiny):
    directory = hub.repositories[MODEL] = shutil.copytree(tiny("transcriber"), Path("tuned"))
    config_path = directory / "generation_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"language": "finnish"}))
    key_fields = Whisper(MODEL).get_cache_key_fields(Cache())
    assert key_fields["prompt"] == {"languages": ["finnish"]}
    shutil.rmtree(hub.cache_directory)
    hub.stop_responding()
    assert Whisper(MODEL).get_cache_key_fields(Cache()) == key_fields
    assert not hub.requests


def test_official_whisper_key_needs_only_commit(hub, tiny):
    hub.repositories["openai/whisper-base"] = tiny("transcriber")
    key_fields = Whisper("openai/whisper-base").get_cache_key_fields(Cache())
    assert hub.pop_downloaded_files() == ["config.json"]
    settings = {"language": None, "full_window": False, "precision": "auto"}
    assert key_fields == {"class": "Whisper", "version": 1, "settings": settings, "revision": key_fields["revision"]}
