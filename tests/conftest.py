import gc
import os
from pathlib import Path

import hypothesis
import pytest
import tiny_models
import tiny_parsers
import torch
from chat_server import ChatServer
from helpers import ROOT, Project
from tiny_pretrained import save_tiny_pretrained

from affectnet.runs import exports
from affectnet.runtime.trankit_environment import get_environment_directory, get_interpreter_path

if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that outnumber the cores wait for each other most of the time.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# The references in plain transformers would fetch kernels for a GPU, and its convolutions would round to TF32.
os.environ["USE_HUB_KERNELS"] = "0"
torch.backends.cudnn.allow_tf32 = False

hypothesis.settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_xdist_auto_num_workers():
    """Use one worker more than there are cores, because many tests wait for subprocesses."""
    return os.cpu_count() + 1


@pytest.fixture(autouse=True, scope="module")
def freeze_garbage_collector():
    """Exclude existing objects from collection, which would otherwise traverse PyTorch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Redirect the working directory, the cache and W&B to the test's temporary directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AFFECTNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"), prepend=os.pathsep)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function that gives the directory of a small random model of an architecture."""
    root = tmp_path_factory.mktemp("models")

    def get_model_directory(name):
        return str(root / name if (root / name).exists() else tiny_models.save_model(name, root / name))

    return get_model_directory


@pytest.fixture(scope="session")
def tiny_pretrained_directory(tmp_path_factory, tiny):
    return save_tiny_pretrained(tmp_path_factory.mktemp("ready-model"), tiny("whisper"))


@pytest.fixture
def tiny_pretrained(tiny_pretrained_directory, monkeypatch):
    """Replace the ready model, in this process, by a tiny one with the same classes, and return its directory."""
    monkeypatch.setattr(exports, "PRETRAINED_DIRECTORY", tiny_pretrained_directory)
    return tiny_pretrained_directory


@pytest.fixture(scope="session")
def corpora():
    if not os.environ.get("AFFECTNET_TEST_DATA"):
        pytest.skip("AFFECTNET_TEST_DATA does not name a directory with the real corpora")
    return Path(os.environ["AFFECTNET_TEST_DATA"])


@pytest.fixture
def chat():
    with ChatServer() as server:
        yield server


@pytest.fixture(scope="session")
def spacy_model(tmp_path_factory):
    return str(tiny_parsers.save_spacy(tmp_path_factory.mktemp("spacy")))


@pytest.fixture(scope="session")
def trankit_models(tmp_path_factory):
    """Return the arguments that give Trankit small random weights."""
    if not get_interpreter_path(get_environment_directory()).exists():
        pytest.skip("Trankit has no environment; affectnet install-trankit makes it")
    return tiny_parsers.save_trankit(tmp_path_factory.mktemp("trankit"))
