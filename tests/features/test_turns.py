"""Token sequences with the earlier turns of a dialogue."""

import shutil

import numpy as np
import pytest
import transformers
from dialogue_rows import make_dialogue_data, make_dialogues
from hypothesis import given
from hypothesis import strategies as st

from affectnet.errors import InputError
from affectnet.features import TextEncoder
from affectnet.features.turns import tokenize_turns
from affectnet.io.dialogues import UNKNOWN_SPEAKER, DialogueTurns

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", "?", "a", "b", "c", *(f"t{index}" for index in range(20))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model directory without weights."""
    directory = tmp_path_factory.mktemp("tokenizer")
    transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=64).save_pretrained(directory)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(directory)
    return str(directory)


def format_turns(feature, texts, dialogues, turn_ranks, speakers):
    """Return each row's tokens as a string, with | before the pooled ones."""
    turns = DialogueTurns(np.array(dialogues), np.array(turn_ranks), np.array(speakers))
    return [
        " ".join(WORDS[token] if token >= 0 else "|" for token in [*token_ids[:start], -1, *token_ids[start:]])
        for token_ids, start in tokenize_turns(feature, texts, turns)
    ]


def test_row_follows_earlier_turns_with_relative_speaker_labels(model):
    feature = TextEncoder(model, context_turns=3)
    texts = ["t4", "t0", "t9", "t1", "t2", "t3"]
    assert format_turns(feature, texts, [0, 0, 1, 0, 0, 0], [5, 0, 1, 2, 3, 4], [7, 7, 7, 3, UNKNOWN_SPEAKER, 5]) == [
        "[CLS] c : t1 [SEP] ? : t2 [SEP] b : t3 [SEP] | a : t4 [SEP]",
        "[CLS] | a : t0 [SEP]",
        "[CLS] | a : t9 [SEP]",
        "[CLS] b : t0 [SEP] | a : t1 [SEP]",
        "[CLS] c : t0 [SEP] b : t1 [SEP] | a : t2 [SEP]",
        "[CLS] c : t0 [SEP] b : t1 [SEP] ? : t2 [SEP] | a : t3 [SEP]",
    ]


def test_oldest_turns_are_dropped_before_the_row_is_truncated(model):
    feature = TextEncoder(model, context_turns=9, max_tokens=10)
    assert format_turns(feature, ["t0", "t1", "t2", "t3 " * 9, "t4"], [0] * 5, range(5), [0] * 5)[2:] == [
        "[CLS] a : t1 [SEP] | a : t2 [SEP]",
        "[CLS] | a : t3 t3 t3 t3 t3 t3 [SEP]",
        "[CLS] | a : t4 [SEP]",
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=20), st.integers(0, 1000))
def test_row_depends_on_neither_later_turns_nor_speaker_ids(model, rows, seed):
    feature = TextEncoder(model, context_turns=4, max_tokens=16)
    rng = np.random.default_rng(seed)
    dialogues, speakers = np.array(rows).T
    ranks = rng.permutation(len(rows))
    texts = np.array([f"t{rank}" for rank in ranks], object)
    expected = np.array(format_turns(feature, texts, dialogues, ranks, speakers))
    kept = (ranks <= ranks[0]) & (dialogues == dialogues[0])
    renamed = rng.permutation(3)[speakers]
    assert format_turns(feature, texts[kept], dialogues[kept], ranks[kept], renamed[kept]) == expected[kept].tolist()


def test_ids_without_context_equal_those_of_transformers(model):
    texts = ["t1 t2", "", "t3 " * 100]
    expected = transformers.AutoTokenizer.from_pretrained(model)(texts, truncation=True, max_length=64)["input_ids"]
    assert tokenize_turns(TextEncoder(model), texts, None) == [(token_ids, 0) for token_ids in expected]


def test_context_turns_validates_the_dialogues_and_keeps_turns_with_other_labels(model):
    rows, features = make_dialogues(), {"words": TextEncoder(model, context_turns=1)}
    data = make_dialogue_data(rows, {"emotion": ["joy", "anger"]}, features, other_labels="drop")
    assert [len(turns) for turns in data.validate_corpus().corpus.inputs.turns.group_by_dialogue()] == [8] * 15
    with pytest.raises(InputError, match="no row has a dialogue, which the feature 'words' needs"):
        make_dialogue_data(rows.drop(columns="dialogue"), features=features).validate_corpus()
    with pytest.raises(InputError, match="duplicate turn"):
        make_dialogue_data(rows.assign(turn=rows["turn"] // 2), features=features).validate_corpus()


def test_tokenizer_is_loaded_once(model, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    feature = TextEncoder(str(directory), context_turns=1)
    expected = tokenize_turns(feature, ["t1"], None)
    for path in directory.iterdir():
        path.unlink()
    assert tokenize_turns(feature, ["t1"], None) == expected
