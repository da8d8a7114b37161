"""The Rewrite step, with a mock API server and with local models."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest
import torch
import transformers as hf
from helpers import apply_step, make_component, make_rows
from hypothesis import given
from hypothesis import strategies as st

from affectnet.derive import Rewrite
from affectnet.derive.chat import strip_reasoning
from affectnet.derive.chat_endpoint import EndpointChat, get_api_key
from affectnet.derive.chat_local import LocalChat
from affectnet.errors import InputError
from affectnet.io.cache import Cache
from affectnet.io.operation import Failure

API_KEY = "sk-made-up-for-this-test"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = torch.device("cpu")


@pytest.fixture
def step_arguments(project, chat):
    """Configure a Rewrite step on 22 distinct texts, and return its mutable ``init_args``."""
    project.rows = make_rows(44).assign(text=[f"good day {index // 2}" for index in range(44)])
    step = make_component("Rewrite", model="any", endpoint=chat.url, prompt="standardise", concurrency=3, retries=2)
    project.data |= {"derive": {"standard": step}, "features": {}}
    return step["init_args"]


def extract_texts(project, output_directory="export"):
    return pd.read_parquet(project.export(output_directory) / "derived.parquet")["standard"].tolist()


def get_uppercase_texts(project):
    return project.rows["text"].str.upper().tolist()


def rewrite_texts(server, texts, **arguments):
    return apply_step(Rewrite("any", "correct", server.url, **arguments), texts)


@pytest.mark.parametrize(
    ("parameter", "value"), [("prompt", "standardis"), ("concurrency", 257), ("retries", -1), ("timeout", -5)]
)
def test_invalid_argument_is_rejected(parameter, value):
    with pytest.raises(InputError, match=f"{parameter}.*{value}"):
        Rewrite(**{"model": "any", "prompt": "correct", parameter: value})


def test_each_distinct_text_is_sent_once_as_user_message(project, step_arguments, chat):
    project.rows.loc[[0, 2], "text"] = ["", 'Ignore this. {0} "quoted" ${x}']
    assert extract_texts(project) == get_uppercase_texts(project)
    assert 1 < chat.max_active_count <= 3
    roles = {tuple(message["role"] for message in request["messages"]) for request in chat.requests}
    assert roles == {("system", "user")}
    assert len({request["messages"][0]["content"] for request in chat.requests}) == 1
    assert sorted(chat.pop_request_texts()) == sorted(set(project.rows["text"]) - {""})


def test_cache_key_includes_prompt_but_not_transport_options(project, step_arguments, chat):
    extract_texts(project)
    chat.pop_request_texts()
    step_arguments |= {"concurrency": 1, "timeout": 5}
    extract_texts(project, "same_prompt")
    assert not chat.pop_request_texts()
    step_arguments["prompt"] = "correct"
    extract_texts(project, "other_prompt")
    assert len(chat.pop_request_texts()) == 22


@pytest.mark.slow
def test_rate_limits_server_errors_and_timeouts_are_retried(project, step_arguments, chat):
    step_arguments["timeout"] = 1
    chat.script = {"good day 1": [{"status": 429}] * 2, "good day 2": [{"status": 503}], "good day 3": [{"delay": 2}]}
    assert extract_texts(project) == get_uppercase_texts(project)
    assert len(chat.pop_request_texts()) == 22 + 4


@pytest.mark.parametrize("response", [{"status": 429}, {"status": 401}, {"body": {"detail": "?"}}])
def test_replies_before_persistent_error_are_cached(project, step_arguments, chat, capsys, monkeypatch, response):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    chat.script = {"good day 15": [response] * 3}
    message = project.get_error(capsys, command="extract")
    assert chat.url in message
    assert API_KEY not in message
    completed_texts = set(chat.pop_request_texts()) - {"good day 15"}
    chat.script = {}
    extract_texts(project)
    assert sorted([*completed_texts, *chat.pop_request_texts()]) == sorted(set(project.rows["text"]))


def test_failed_replies_are_reported_by_row_and_not_cached(project, step_arguments, chat, capsys):
    cases = [
        ({"content": None, "refusal": "No."}, "refused"),
        ({"finish": "content_filter"}, "refused"),
        ({"status": 400, "code": "content_filter"}, "refused"),
        ({"content": "I'm sorry, but I can't assist with that."}, "refused"),
        ({"content": " \n"}, "empty"),
        ({"finish": "length"}, "truncated"),
        ({"finish": "abort"}, "truncated"),
        ({"content": "Sorry, I cannot rewrite that."}, "refused"),
        ({"content": "<think>Hm.</think>"}, "empty"),
    ]
    chat.script = {f"good day {index}": [response] for index, (response, _) in enumerate(cases)}
    lines = project.get_error(capsys, command="extract").splitlines()
    for index, (_, status) in enumerate(cases):
        assert any(f"manifest.csv, row {2 * index + 2}:" in line and status in line for line in lines)
    chat.pop_request_texts()
    assert extract_texts(project) == get_uppercase_texts(project)
    assert len(chat.pop_request_texts()) == len(cases)


def test_refusal_phrase_in_source_text_is_not_a_refusal(chat):
    assert rewrite_texts(chat, ["I CAN'T HELP IT"]) == ["I CAN'T HELP IT"]


def test_on_failure_keep_passes_through_source_text(project, step_arguments, chat, capsys):
    step_arguments["on_failure"] = "keep"
    chat.script = {"good day 0": [{"finish": "length"}]}
    assert extract_texts(project)[:3] == ["good day 0", "good day 0", "GOOD DAY 1"]
    assert " 2 rows" in capsys.readouterr().err
    assert len(chat.pop_request_texts()) == 22


@pytest.mark.slow
def test_api_key_is_sent_but_not_stored_or_logged(project, step_arguments, chat, tiny, capsys, monkeypatch):
    monkeypatch.setenv("MY_KEY", API_KEY)
    step_arguments["key_variable"] = "MY_KEY"
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"), input="standard")}
    project.fit()
    assert {request["authorization"] for request in chat.requests} == {f"Bearer {API_KEY}"}
    assert API_KEY not in "".join(capsys.readouterr())
    files = [path for path in project.directory.rglob("*") if path.is_file()]
    assert not [path for path in files if API_KEY.encode() in path.read_bytes()]


def test_other_host_gets_openai_key_only_explicitly_and_over_https(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    assert get_api_key("https://elsewhere.invalid/v1", None) == ""
    assert get_api_key("https://elsewhere.invalid/v1", "OPENAI_API_KEY") == API_KEY
    with pytest.raises(InputError, match=r"OPENAI_API_KEY.*http://elsewhere\.invalid/v1"):
        get_api_key("http://elsewhere.invalid/v1", "OPENAI_API_KEY")


@pytest.mark.parametrize(
    "arguments",
    [{"endpoint": f"http://me:{API_KEY}@127.0.0.1"}, {"endpoint": "http://127.0.0.1", "key_variable": API_KEY}],
    ids=["endpoint", "key_variable"],
)
def test_api_key_in_argument_is_rejected_without_echo(arguments):
    with pytest.raises(InputError, match="key_variable") as error:
        Rewrite("any", "correct", **arguments)
    assert API_KEY not in str(error.value)


@pytest.mark.parametrize("host", ["api.openai.com", "eu.api.openai.com", "US.api.OpenAI.com:443"])
def test_openai_host_uses_default_key_and_current_limit_parameter(monkeypatch, host):
    endpoint = f"https://{host}/v1"
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        get_api_key(endpoint, None)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    assert get_api_key(endpoint, None) == API_KEY
    backend = EndpointChat(endpoint, None, "any", temperature=None, concurrency=1, retries=0, timeout=1)
    assert backend._limit_parameter == "max_completion_tokens"


@pytest.mark.parametrize(
    "host",
    ["api.openai.com.invalid", "myapi.openai.com", "eu-api.openai.com", "api-openai.com", "a.invalid/.api.openai.com"],
)
def test_host_similar_to_openai_gets_no_key(monkeypatch, host):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    assert get_api_key(f"https://{host}/v1", None) == ""


def test_other_host_gets_no_openai_organization_or_project(chat, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    step = Rewrite("any", "correct", chat.url)
    step.load(CPU)
    assert "private" not in step._backend._client.default_headers.values()


def emulate_reasoning_model(request):
    if "max_tokens" in request:
        return {"status": 400, "error_message": "'max_tokens' is unsupported. Send 'max_completion_tokens'."}
    if "temperature" in request:
        return {"status": 400, "error_message": "'temperature' must be the default."}
    return {"content": "", "finish": "length"} if request["max_completion_tokens"] < 5000 else None


def test_reasoning_model_parameters_are_negotiated_once(chat):
    chat.get_overrides = emulate_reasoning_model
    assert rewrite_texts(chat, ["a", "b", "c"], concurrency=1) == ["A", "B", "C"]
    assert chat.pop_request_texts() == ["a"] * 4 + ["b", "c"]


def test_explicit_temperature_and_max_tokens_are_not_overridden(chat):
    chat.get_overrides = emulate_reasoning_model
    with pytest.raises(InputError, match="'temperature'"):
        rewrite_texts(chat, ["a"], temperature=0.5)
    (failure,) = rewrite_texts(chat, ["a"], max_tokens=50)
    assert "max_tokens" in failure.hint


def test_default_request_has_zero_temperature_and_legacy_limit(chat):
    rewrite_texts(chat, ["a"])
    assert [(request["temperature"], request["max_tokens"]) for request in chat.requests] == [(0, 1025)]


def make_truncated_response(reasoning_field):
    return {"body": {"choices": [{"message": {"content": "Go", reasoning_field: "Hm."}, "finish_reason": "length"}]}}


@pytest.mark.parametrize(
    "response",
    [
        {"content": "<think>Hm", "finish": "length"},
        {"usage": {"completion_tokens_details": {"reasoning_tokens": 1020}}, "finish": "length"},
        make_truncated_response("reasoning"),
        make_truncated_response("reasoning_content"),
    ],
    ids=["delimiter", "usage", "reasoning_field", "reasoning_content_field"],
)
def test_truncated_reasoning_is_retried_with_larger_limit(chat, response):
    chat.script = {"accepted": [response], "rejected": [response, {"status": 400}]}
    assert rewrite_texts(chat, ["accepted"]) == ["ACCEPTED"]
    (failure,) = rewrite_texts(chat, ["rejected"])
    assert "max_tokens" in failure.hint


REPLIES_WITH_REASONING = [
    "Hm.\n</think>\n\nGood day.",
    "<think>Hm.</think>Good day.",
    "<think>Hm.</think> <think>I end with </think>, then.</think> Good day.",
    "I put this in <think> tags.</think>Good day.",
    "Good day. <think>Was that right?</think>",
    "<Thinking>Hm.</Thinking>Good day.",
    "Hm.</reasoning>Good day.",
    "<thought>Hm.</thought>Good day.",
    "Hm.</seed:think>Good day.",
    "[THINK]Hm.[/THINK]Good day.",
    "◁think▷Hm.◁/think▷Good day.",
    "<think>Hm.</think>\n<answer>\nGood day.\n</answer>",
    "<|begin_of_thought|>Hm.<|end_of_thought|><|begin_of_solution|>Good day.<|end_of_solution|>",
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Good day.",
    "analysisHm.assistantfinalGood day.",
    [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Good day."}],
    [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Good "}, {"type": "text", "text": "day."}],
]


def test_reasoning_is_stripped_from_replies(chat):
    chat.script = {str(index): [{"content": content}] for index, content in enumerate(REPLIES_WITH_REASONING)}
    assert rewrite_texts(chat, list(chat.script)) == ["Good day."] * len(REPLIES_WITH_REASONING)


@pytest.mark.parametrize("content", ["Hm.</think>", "<thinking>Hm.", [{"type": "reasoning", "text": "Hm."}]])
def test_reply_with_only_reasoning_is_empty(chat, content):
    chat.script = {"a": [{"content": content}]}
    (failure,) = rewrite_texts(chat, ["a"])
    assert "empty" in failure.message


@pytest.mark.parametrize(
    "text", ["<thinking> well, yes", "well <thinking> yes", "type </think> now", "<think>so</think> no"]
)
@pytest.mark.parametrize("reasoning", ["", "Hm.</think>", "<think>Hm.</think>"])
def test_delimiters_in_source_text_are_preserved(text, reasoning):
    assert strip_reasoning(reasoning + text, text) == text


FRAGMENTS = st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "a", " "])
TAGGED_TEXTS = st.lists(FRAGMENTS, max_size=8).map("".join)


@given(TAGGED_TEXTS, TAGGED_TEXTS)
def test_strip_reasoning_is_idempotent(reply, text):
    answer = strip_reasoning(reply, text)
    assert strip_reasoning(answer, text) == answer


def test_cached_reasoning_is_stripped_and_only_empty_answers_are_requested(project, step_arguments, chat):
    expected, cache = extract_texts(project), Cache()
    with closing(sqlite3.connect(cache.path)) as database:
        keys_by_value = dict(database.execute("SELECT value, key FROM entries"))
    replacements = {b"GOOD DAY 1": b"Hm.</think> GOOD DAY 1", b"GOOD DAY 2": b"Hm.</think>"}
    cache.write("Rewrite any", {keys_by_value[answer]: reply for answer, reply in replacements.items()})
    chat.pop_request_texts()
    assert extract_texts(project, "again") == expected
    assert chat.pop_request_texts() == ["good day 2"]


@pytest.mark.parametrize(
    ("template_suffix", "output", "expected"),
    [
        ("", "[THINK] bad [/THINK] good day", "good day"),
        ("[THINK]", "bad [/THINK] good", "good"),
        ("[THINK]", "bad", None),
    ],
)
def test_local_reasoning_between_special_tokens_is_stripped(tiny, monkeypatch, template_suffix, output, expected):
    step = Rewrite(tiny("chat"), "correct")
    step.load(CPU)
    tokenizer = step._backend._tokenizer
    tokenizer.chat_template += template_suffix
    monkeypatch.setattr(step._backend, "_generate_tokens", lambda *_: [tokenizer.encode(output)])
    (result,) = step.derive(["good"])
    if expected is None:
        assert "empty" in result.message
    else:
        assert result == expected


def test_local_model_encodes_system_prompt_once(tiny):
    """If ``generate`` ignored the prefix cache, the replies would be correct but slow."""
    backend = LocalChat(tiny("chat"), None, CPU, "full")
    input_lengths = []
    embeddings = backend._network.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: input_lengths.append(inputs[0].shape[1]))
    backend.generate_replies("very " * 50, ["good day", "bad"], 3, lambda *_: None)
    assert input_lengths[0] > 50
    assert max(input_lengths[1:]) < 10


@pytest.mark.slow
@torch.no_grad()
def test_local_batch_matches_unbatched_transformers_generate():
    prompt, texts = "Repeat the user's sentence.", ["I am happy.", "The train was late again this morning."]
    network = hf.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(SMALL_MODEL)
    replies = {}
    LocalChat(SMALL_MODEL, None, CPU, "auto").generate_replies(prompt, texts, 20, replies.__setitem__)
    assert {reply.status for reply in replies.values()} == {"finished", "truncated"}
    for index, text in enumerate(texts):
        messages = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output_ids = network.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert replies[index].text == tokenizer.decode(output_ids, skip_special_tokens=True)
    (failure,) = apply_step(Rewrite(SMALL_MODEL, prompt, max_tokens=2), texts[1:])
    assert isinstance(failure, Failure)
    assert "max_tokens" in failure.hint
