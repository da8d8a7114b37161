"""Chat backend for OpenAI-compatible APIs."""

import logging
import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from affectnet.derive.chat import REASONING_START, Reply, ReplyCallback
from affectnet.errors import InputError

log = logging.getLogger(__name__)

LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}
# The default token limit is the character count of the text plus a margin. Not every server allows the larger margin.
TOKEN_MARGIN, REASONING_TOKEN_MARGIN = 1024, 25_000
# OpenAI's reasoning models accept only the current parameter, and many other servers only the legacy one.
LIMIT_PARAMETER, LEGACY_LIMIT_PARAMETER = "max_completion_tokens", "max_tokens"

# Also matches regional hosts, such as eu.api.openai.com.
_OPENAI_HOST = re.compile(r"([a-z\d-]+\.)*api\.openai\.com\.?")
_NORMAL_FINISH_REASONS = {"stop", "eos", "eos_token", "end_turn", None}
_CONTENT_FILTER_CODES = {"content_filter", "content_policy_violation", "invalid_prompt"}


def validate_endpoint(endpoint: str, key_variable: str | None) -> None:
    """Raise ``InputError`` if an argument is malformed, or could write an API key into the stored config.

    The messages omit the values, which may contain a key.
    """
    if re.search(r"[@?]", endpoint):
        raise InputError(
            "Rewrite's endpoint must not contain credentials or a query string, because it is stored with the run. "
            "Pass the API key through key_variable."
        )
    if not re.fullmatch(r"https?://(\[[\da-f:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", endpoint):
        raise InputError("Rewrite's endpoint must be a URL, such as https://api.openai.com/v1.")
    if key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z\d_]*", key_variable):
        raise InputError("Rewrite's key_variable must be the uppercase name of an environment variable, not the key.")


def is_openai_endpoint(endpoint: str) -> bool:
    """Return whether the host of the URL ``endpoint`` belongs to OpenAI's API."""
    return bool(_OPENAI_HOST.fullmatch(urlsplit(endpoint).hostname or ""))


def get_api_key(endpoint: str, key_variable: str | None) -> str:
    """Return the API key for ``endpoint`` from the environment, or "" if the server may not require one.

    Without ``key_variable``, ``OPENAI_API_KEY`` is used only for OpenAI and for loopback hosts.

    Raises:
        InputError: If a required key is unset, or a key would be sent to a remote host over plain HTTP.
    """
    url = urlsplit(endpoint)
    is_loopback, is_openai = url.hostname in LOOPBACK_HOSTS, is_openai_endpoint(endpoint)
    variable = key_variable or ("OPENAI_API_KEY" if is_openai or is_loopback else "")
    api_key = os.environ.get(variable, "").strip()
    if not api_key and (key_variable or is_openai):
        raise InputError(f"Rewrite requires an API key for {endpoint}. Set the environment variable {variable}.")
    if api_key and url.scheme == "http" and not is_loopback:
        raise InputError(f"The key in {variable} would be sent to {endpoint} unencrypted. Use https or an SSH tunnel.")
    return api_key


class EndpointChat:
    """A ``ChatBackend`` that sends concurrent requests to a chat completions API.

    Args:
        endpoint: The base URL.
        key_variable: The environment variable with the API key. See ``get_api_key``.
        model: The model name in the API.
        temperature: The sampling temperature, or None to omit the parameter.
        concurrency: The maximum number of requests in flight.
        retries: The maximum number of retries of a request.
        timeout: The timeout of a request in seconds.
    """

    def __init__(
        self,
        endpoint: str,
        key_variable: str | None,
        model: str,
        temperature: float | None,
        concurrency: int,
        retries: int,
        timeout: float,
    ) -> None:
        from openai import OpenAI

        self._endpoint = endpoint
        self._model = model
        self._concurrency = concurrency
        self._api_key = get_api_key(endpoint, key_variable)
        self._client = OpenAI(base_url=endpoint, api_key=self._api_key or "none", max_retries=retries, timeout=timeout)
        if not is_openai_endpoint(endpoint):  # The client reads these from the environment, and sends them as headers.
            self._client.organization = self._client.project = None
        # These adapt to the server's responses.
        self._temperature = temperature
        self._limit_parameter = LIMIT_PARAMETER if is_openai_endpoint(endpoint) else LEGACY_LIMIT_PARAMETER
        self._token_margin = TOKEN_MARGIN
        self._lock = threading.Lock()

    def close(self) -> None:
        self._client.close()

    def generate_replies(
        self, system_prompt: str, texts: Sequence[str], max_tokens: int | None, on_reply: ReplyCallback
    ) -> None:
        """Request the replies. After an error or interrupt, only the requests in flight finish, as they are billed."""
        stop_event = threading.Event()

        def process_text(index: int) -> None:
            if stop_event.is_set():
                return
            try:
                on_reply(index, self._request_reply(system_prompt, texts[index], max_tokens))
            except Exception:
                stop_event.set()
                raise

        with ThreadPoolExecutor(self._concurrency) as executor:
            try:
                list(executor.map(process_text, range(len(texts))))
            finally:
                stop_event.set()

    def _request_reply(self, system_prompt: str, text: str, max_tokens: int | None) -> Reply:
        import openai

        messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": text}]
        token_limit = max_tokens or self._token_margin + len(text)
        reasoning_limit = REASONING_TOKEN_MARGIN + len(text)
        try:
            completion = self._create_completion(messages, token_limit)
            if not max_tokens and token_limit < reasoning_limit and _is_truncated_by_reasoning(completion):
                with suppress(openai.BadRequestError):  # The limit may exceed the model's context length.
                    completion = self._create_completion(messages, reasoning_limit)
                    self._token_margin = REASONING_TOKEN_MARGIN
            choice = completion.choices[0]
            content, finish_reason = _extract_text(choice.message.content), choice.finish_reason
        except openai.APIError as error:
            if error.code in _CONTENT_FILTER_CODES:
                return Reply("", "refused")
            # Servers echo an invalid key, so the message is redacted and the exception is not chained.
            cause = str(error).replace(self._api_key, "[key]") if self._api_key else str(error)
            raise self._create_request_error(f"{type(error).__name__}: {cause[:400]}") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._create_request_error("the response is not a chat completion") from None
        if choice.message.refusal or finish_reason == "content_filter":
            return Reply("", "refused")
        return Reply(content, "finished" if finish_reason in _NORMAL_FINISH_REASONS else "truncated")

    def _create_completion(self, messages: Any, token_limit: int) -> Any:
        """Send a request, and retry without a temperature of 0 or the legacy limit parameter if the server rejects it.

        The supported parameters cannot be inferred from the model name. Later requests reuse the accepted ones.
        """
        import openai

        temperature, limit_parameter = self._temperature, self._limit_parameter
        while True:
            parameters: dict[str, Any] = {limit_parameter: token_limit}
            if temperature is not None:
                parameters["temperature"] = temperature
            try:
                completion = self._client.chat.completions.create(model=self._model, messages=messages, **parameters)
                break
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if temperature == 0 and "temperature" in str(error).lower():
                    temperature = None
                elif limit_parameter == LEGACY_LIMIT_PARAMETER and LIMIT_PARAMETER in str(error):
                    limit_parameter = LIMIT_PARAMETER
                else:
                    raise
        with self._lock:
            if temperature is None and self._temperature is not None:
                log.warning("%s rejects a temperature of 0, so its default temperature is used.", self._model)
                self._temperature = None
            if limit_parameter == LIMIT_PARAMETER:
                self._limit_parameter = LIMIT_PARAMETER
        return completion

    def _create_request_error(self, cause: str) -> InputError:
        return InputError(
            f"Rewrite's request to {self._endpoint} failed. Check endpoint, model and key_variable. After rate limits "
            "or timeouts, decrease concurrency, or increase retries or timeout. The replies received so far are "
            f"cached.\n  Cause: {cause}"
        )


def _extract_text(content: Any) -> str:
    """Return the text of a message's content, which may be a list of parts with reasoning as a separate part."""
    if isinstance(content, str | None):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    return "".join(
        part["text"] for part in parts if part["type"] in {"text", "output_text"} and not part.get("thought")
    )


def _is_truncated_by_reasoning(completion: Any) -> bool:
    """Return whether ``completion`` reached its token limit with tokens spent on reasoning."""
    choice = completion.choices[0]
    if choice.finish_reason != "length":
        return False
    content = _extract_text(choice.message.content).strip()
    token_details = completion.usage and completion.usage.completion_tokens_details
    fields = choice.message.to_dict(warnings=False)  # Some servers add fields to OpenAI's schema.
    has_reasoning_field = fields.get("reasoning") or fields.get("reasoning_content")
    has_reasoning_tokens = token_details and token_details.reasoning_tokens
    return bool(not content or REASONING_START.match(content) or has_reasoning_field or has_reasoning_tokens)
