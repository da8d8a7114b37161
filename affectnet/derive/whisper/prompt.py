"""The language and task tokens of Whisper's decoder prompt."""

import json
import re
from pathlib import Path
from typing import Any, TypedDict

from affectnet.errors import InputError, suggest_choice
from affectnet.io.cache import Cache, digest_json
from affectnet.io.downloads import CONFIG_FILE
from affectnet.io.pretrained import GENERATION_CONFIG_FILE, load_model_json

DEFAULT_TASK = "transcribe"
ENGLISH_TOKEN = "<|en|>"


class Prompt(TypedDict, total=False):
    """The candidate languages and the task. By default, the language is detected and the task is transcription."""

    languages: list[str]
    task: str


def read_cached_prompt(model: str, commit: str | None, cache: Cache) -> Prompt:
    """Return ``read_prompt`` through ``cache``, so that a fully cached run needs neither the Hub nor model files."""
    if _is_openai_model(model) or Path(model).is_dir():
        return read_prompt(model, commit)
    key = digest_json(["prompt", commit])
    if cached := cache.get(key):
        return json.loads(cached)
    prompt = read_prompt(model, commit)
    cache.write("revision", {key: json.dumps(prompt).encode()})
    return prompt


def read_prompt(model: str, commit: str | None) -> Prompt:
    """Return the prompt with which a checkpoint was fine-tuned, with the same precedence as in transformers."""
    config = {} if _is_openai_model(model) else load_model_json(model, commit, GENERATION_CONFIG_FILE)
    if not config or not config.get("is_multilingual", True):
        return {}
    language, task = config.get("language"), config.get("task")
    if not (language or task):
        if config.get("forced_decoder_ids") is not None:
            language, task = _parse_forced_ids(config["forced_decoder_ids"], config)
        else:
            model_config = load_model_json(model, commit, CONFIG_FILE)
            language, task = _parse_forced_ids(model_config.get("forced_decoder_ids"), config)
            # OpenAI's config.json forces English for every model, and fine-tuned checkpoints inherit it.
            if language == ENGLISH_TOKEN:
                language = None
    prompt: Prompt = {}
    if language:
        prompt["languages"] = language if isinstance(language, list) else [language]
    if task and task != DEFAULT_TASK:
        prompt["task"] = task
    return prompt


def is_english_only(model: str) -> bool:
    """Return whether ``model`` is known to have no language tokens, without contacting the Hub."""
    if Path(model).is_dir():
        config = load_model_json(model, None, GENERATION_CONFIG_FILE)
        return not config.get("is_multilingual", "lang_to_id" in config)
    return model.endswith(".en")


def get_language_token_ids(model: str, vocabulary: dict[str, int], languages: list[str]) -> list[int]:
    """Return the token ids of ``languages``, or of all languages if the list is empty.

    Args:
        model: The model id or directory, for the error message.
        vocabulary: The id of each language token, such as ``<|fi|>``. It is empty for an English-only model.
        languages: Codes, tokens or English names.
    """
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    token_ids = []
    for language in languages:
        name = language.lower().strip("<|>")
        token = f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
        if token in vocabulary:
            token_ids.append(vocabulary[token])
        elif vocabulary or token != ENGLISH_TOKEN:
            suggestion = suggest_choice(name, TO_LANGUAGE_CODE if vocabulary else ["english"])
            raise InputError(
                f"{model} does not support the language {language!r} ({suggestion}). Set Whisper's language."
            )
    return token_ids or list(vocabulary.values())


def _is_openai_model(model: str) -> bool:
    return bool(re.fullmatch(r"openai/whisper-[\w.-]+", model)) and not Path(model).is_dir()


def _parse_forced_ids(forced_ids: list[list[Any]] | None, config: dict[str, Any]) -> tuple[str | None, str | None]:
    """Return the language token and the task in ``forced_ids``, a list of (position, token id) pairs."""
    token_ids = {token_id for _, token_id in forced_ids or ()}

    def find_name(ids_by_name: dict[str, int] | None) -> str | None:
        return next((name for name, token_id in (ids_by_name or {}).items() if token_id in token_ids), None)

    return find_name(config.get("lang_to_id")), find_name(config.get("task_to_id"))
