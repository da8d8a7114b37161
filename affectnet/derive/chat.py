"""The interface between ``Rewrite`` and its chat model backends, and the removal of reasoning from replies."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

_TAG_NAME = r"(?:\w+:)?(?:think|thinking|thought|thoughts|reason|reasoning|reflection|analysis|scratchpad)"
# The start and end delimiters of a reasoning block. A chat template may end with the first, which the reply then lacks.
_REASONING_DELIMITERS = [
    (rf"<{_TAG_NAME}>", rf"</{_TAG_NAME}>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    (r"<\|channel>", r"<channel\|>"),
    # gpt-oss, with and without its special tokens.
    (r"<\|channel\|>analysis", r"<\|channel\|>final<\|message\|>|assistantfinal"),
]
REASONING_START = re.compile("|".join(start for start, _ in _REASONING_DELIMITERS), re.IGNORECASE)
REASONING_END = re.compile("|".join(end for _, end in _REASONING_DELIMITERS), re.IGNORECASE)
_ANSWER_BLOCK = re.compile(
    r"(?:<(?:answer|response)>|<\|(?:begin_of_solution|START_RESPONSE)\|>)(.*)"
    r"(?:</(?:answer|response)>|<\|(?:end_of_solution|END_RESPONSE)\|>)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Reply:
    """The output of a chat model for one text."""

    text: str
    status: Literal["finished", "truncated", "refused"]


# Called with the index of a text and its reply.
ReplyCallback = Callable[[int, Reply], None]


class ChatBackend(Protocol):
    """A remote or local chat model."""

    def generate_replies(
        self, system_prompt: str, texts: Sequence[str], max_tokens: int | None, on_reply: ReplyCallback
    ) -> None:
        """Send each text as the user message of a separate conversation.

        Args:
            system_prompt: The system message of every conversation.
            texts: The user messages.
            max_tokens: The maximum length of a reply, or None to derive it from the length of the text.
            on_reply: Called as each reply arrives, in any order and from any thread.
        """

    def close(self) -> None:
        """Release the connection or the model."""


def strip_reasoning(reply: str, source_text: str) -> str:
    """Remove reasoning blocks and answer tags from ``reply``, but preserve delimiters that ``source_text`` contains.

    The function is idempotent, so it can be applied again to a cached result.

    >>> strip_reasoning("They mean 'going to'.</think> I am going to.", "I'm gonna")
    'I am going to.'
    """
    while (stripped := _strip_one_block(reply, source_text)) != reply:
        reply = stripped
    return reply


def _strip_one_block(reply: str, source_text: str) -> str:
    reply = reply.strip()
    starts, ends = list(REASONING_START.finditer(reply)), list(REASONING_END.finditer(reply))
    begins_with_reasoning = REASONING_START.match(reply) and not REASONING_START.match(source_text.strip())
    added_end_count = max(len(ends) - len(REASONING_END.findall(source_text)), 1 if begins_with_reasoning else 0)
    if ends and added_end_count and (answer := reply[ends[added_end_count - 1].end() :]):
        return answer
    if begins_with_reasoning or len(starts) > len(REASONING_START.findall(source_text)):
        return reply[: starts[0].start()]  # The reasoning extends to the end of the reply.
    if added_end_count:
        return ""
    answer_block = _ANSWER_BLOCK.fullmatch(reply)
    return answer_block[1] if answer_block and not _ANSWER_BLOCK.search(source_text) else reply
