"""Token sequences in which a text follows the earlier turns of its dialogue."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from affectnet.features.base import Feature
from affectnet.features.context import Context
from affectnet.features.text_encoder import TextEncoder
from affectnet.features.tokenization import TruncatingTokenizer
from affectnet.io.dialogues import UNKNOWN_SPEAKER, DialogueTurns

# The row's speaker has the first label, and the others follow in the order of their most recent turns.
SPEAKER_LABELS = ascii_uppercase
UNKNOWN_SPEAKER_LABEL = "?"


class TokenizedTurn(NamedTuple):
    """The input of a text encoder for one row.

    Attributes:
        token_ids: The earlier turns and then the row's text, with the special tokens.
        start: The index of the row's first token. ``token_ids[start:]`` are pooled.
    """

    token_ids: list[int]
    start: int


def get_dialogue_features(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Return the features that read other turns of a row's dialogue, by name."""
    return {
        name: feature
        for name, feature in features.items()
        if isinstance(feature, Context) or (isinstance(feature, TextEncoder) and feature.context_turns)
    }


def tokenize_turns(feature: TextEncoder, texts: Sequence[str], turns: DialogueTurns | None) -> list[TokenizedTurn]:
    """Tokenise each text after up to ``feature.context_turns`` earlier turns, without loading the model's weights.

    For BERT, a row is ``[CLS] A: text [SEP] B: text [SEP] A: text [SEP]``, where A is always the row's speaker. The
    oldest turns are dropped to fit ``feature.max_tokens``. Without ``context_turns``, the ids are the extractor's.

    Args:
        feature: The encoder.
        texts: The text of each row.
        turns: The dialogue structure of the same rows, or None if each is the first turn of a dialogue.
    """
    if len(texts) == 0:
        return []
    model = str(Path(feature.model).absolute()) if Path(feature.model).is_dir() else feature.model
    tokenizer = _get_tokenizer(model, feature.commit, feature.max_tokens)
    if not feature.context_turns:
        return [TokenizedTurn(token_ids, 0) for token_ids in tokenizer.encode(texts, record_truncations=False)]
    histories = _format_histories(texts, turns, feature.context_turns)
    return [TokenizedTurn(*encoded) for encoded in tokenizer.encode_segments(histories)]


def _format_histories(texts: Sequence[str], turns: DialogueTurns | None, max_turn_count: int) -> list[list[str]]:
    """Return each row's earlier turns and its own text in turn order, each prefixed by its speaker's label."""
    histories = [[f"{SPEAKER_LABELS[0]}: {text}"] for text in texts]
    if turns is None:
        return histories
    speakers = turns.speakers.tolist()
    for dialogue in turns.group_by_dialogue():
        rows = dialogue.tolist()
        for position, row in enumerate(rows):
            label_indices = {speakers[row]: 0}
            for earlier_row in reversed(rows[max(0, position - max_turn_count) : position]):
                label = UNKNOWN_SPEAKER_LABEL
                if speakers[earlier_row] != UNKNOWN_SPEAKER:
                    label_index = label_indices.setdefault(speakers[earlier_row], len(label_indices))
                    label = SPEAKER_LABELS[min(label_index, len(SPEAKER_LABELS) - 1)]
                histories[row].append(f"{label}: {texts[earlier_row]}")
            histories[row].reverse()
    return histories


@lru_cache(maxsize=8)
def _get_tokenizer(model: str, commit: str | None, max_tokens: int) -> TruncatingTokenizer:
    return TruncatingTokenizer(model, commit, None, max_tokens)
