"""Dependency parsing with Trankit, in a subprocess with a separate environment because its dependencies conflict."""

import json
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, cast, override

import numpy as np
import torch

from affectnet.derive.base import Parser
from affectnet.errors import InputError
from affectnet.io.cache import Cache
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.downloads import CONFIG_FILE, find_model_file, get_model_file
from affectnet.io.parses import serialize_conllu
from affectnet.io.pretrained import Pretrained, resolve_revision, wrap_model_errors
from affectnet.runtime.trankit_environment import get_environment_directory, get_interpreter_path

WORKER_SCRIPT = Path(__file__).with_name("trankit_worker.py")
OFFICIAL_MODEL = "uonlp/trankit"
EMBEDDING_NAME = "xlm-roberta-base"
ENCODER_FILES = ["model.safetensors", "sentencepiece.bpe.model", "tokenizer.json", "tokenizer_config.json"]
MAX_LOG_CHARACTERS = 1500


class Trankit(Pretrained, Parser, stored_name="Trankit"):
    """Lemmatization, morphological tagging and dependency parsing with Trankit, as in the FinnAffect study.

    Requires: affectnet install-trankit.

    Args:
        language: Trankit's name for the language, such as finnish or english.
        model: The Hugging Face repository of Trankit's weights, or a local directory that contains LANGUAGE.zip.
        encoder: The XLM-RoBERTa base model on which they were trained: a Hugging Face model id or a local directory.
        input: The text column.
        revision: A branch, tag or commit of the model.
    """

    @coerce_arguments
    def __init__(
        self,
        language: str,
        model: str = OFFICIAL_MODEL,
        encoder: str = "FacebookAI/xlm-roberta-base",
        input: str = "text",
        revision: str | None = None,
    ) -> None:
        self.language = language
        self.model = model
        self.encoder = encoder
        self.input = input
        self.revision = self.commit = revision
        self._encoder_commit: str | None = None

    @property
    def _language_name(self) -> str:
        return self.language.lower()

    @property
    def _archive_name(self) -> str:
        """The path of the language's weights in the repository."""
        return f"models/v1.0.0/{EMBEDDING_NAME}/{self._language_name}.zip"

    @override
    def get_security_risk(self) -> str | None:
        # A local directory shadows the repository, and the language is part of the archive's path.
        is_official = self.model == OFFICIAL_MODEL and not Path(OFFICIAL_MODEL).exists()
        is_safe_language = self.language.replace("-", "").isalpha()
        return None if is_official and is_safe_language else f"loads pickles from {self.model}, which can run code"

    @override
    def resolve_revision(self, cache: Cache) -> str:
        return resolve_revision(self.model, self.revision, cache, self._archive_name)

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"language": self.language}

    @override
    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        fields = super().get_cache_key_fields(cache)
        self._encoder_commit = resolve_revision(self.encoder, None, cache)
        return fields | {"encoder": self._encoder_commit}

    @override
    def load(self, device: torch.device) -> None:
        """Start the worker process in a temporary directory, and wait until it has loaded the model."""
        interpreter_path = get_interpreter_path(get_environment_directory())
        if not interpreter_path.exists():
            raise InputError(
                f"Trankit has no environment at {get_environment_directory()}. Run: affectnet install-trankit"
            )
        with ExitStack() as resources:
            working_directory = Path(resources.enter_context(tempfile.TemporaryDirectory()))
            self._stage_model_files(working_directory)
            self._log_path = working_directory / "worker.log"
            worker = subprocess.Popen(
                # Isolated mode keeps PYTHONPATH and the script's directory off the worker's import path.
                [str(interpreter_path), "-I", str(WORKER_SCRIPT), self._language_name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=resources.enter_context(self._log_path.open("w")),
                cwd=working_directory,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
            )
            resources.enter_context(suppress(BrokenPipeError))  # Closing the pipe of a dead worker flushes it.
            self._worker = resources.enter_context(worker)
            resources.callback(worker.kill)
            self._request_tokens([])
            self._resources = resources.pop_all()

    @override
    def unload(self) -> None:
        self._resources.close()

    @override
    def parse(self, sentences: list[str]) -> list[str]:
        return [serialize_conllu([_to_conllu_tokens(tokens)]) for tokens in self._request_tokens(sentences)]

    def _stage_model_files(self, directory: Path) -> None:
        """Recreate Trankit's download cache in ``directory``, because its download server no longer exists."""
        with wrap_model_errors(self.encoder):
            encoder_directory = get_model_file(self.encoder, self._encoder_commit, CONFIG_FILE).parent
            for file_name in ENCODER_FILES:
                find_model_file(self.encoder, self._encoder_commit, file_name)
        (directory / EMBEDDING_NAME).symlink_to(encoder_directory.resolve(), target_is_directory=True)

        weights_directory = directory / "weights" / EMBEDDING_NAME / self._language_name
        with wrap_model_errors(self.model):
            archive_path = Path(self.model, f"{self._language_name}.zip")
            if not archive_path.parent.is_dir():
                archive_path = get_model_file(self.model, self.commit, self._archive_name)
            with zipfile.ZipFile(archive_path) as archive:
                archive.extractall(weights_directory)
        (weights_directory / f"{self._language_name}.downloaded").touch()

    def _request_tokens(self, sentences: list[str]) -> list[list[dict[str, Any]]]:
        """Send ``sentences`` to the worker, and return Trankit's tokens for each."""
        request_pipe, response_pipe = cast(IO[bytes], self._worker.stdin), cast(IO[bytes], self._worker.stdout)
        with suppress(BrokenPipeError):
            request_pipe.write(json.dumps(sentences).encode() + b"\n")
            request_pipe.flush()
        response = response_pipe.readline()
        if not response:
            log_tail = self._log_path.read_text(errors="replace")[-MAX_LOG_CHARACTERS:]
            raise InputError(
                f"Trankit's worker process exited. Check language {self.language!r} and model {self.model!r}, or "
                f"recreate the environment with affectnet install-trankit. End of its log:\n{log_tail}"
            )
        return json.loads(response)


def _to_conllu_tokens(tokens: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield CoNLL-U fields for Trankit's tokens, in which a multiword token nests its words under "expanded"."""
    for token in tokens:
        # A word's id is an integer, or a list of one integer.
        words = [
            word | {"id": int(np.min(word["id"])), "form": word["text"]} for word in token.get("expanded", [token])
        ]
        if len(words) > 1:
            yield {"id": (words[0]["id"], "-", words[-1]["id"]), "form": token["text"]}
        yield from words
