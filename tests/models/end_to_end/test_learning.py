"""Synthetic tasks that only one capability of ``EndToEndModel`` can solve, and what must not affect its results."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from helpers import ACCELERATOR, RAW_AUDIO, assign_split, make_rows
from lightning.pytorch import Trainer
from numpy.testing import assert_allclose
from sklearn.metrics import accuracy_score, recall_score

from affectnet import AffectData
from affectnet.features import Columns, FrameTable, SpeechEncoder, TextEncoder
from affectnet.models.end_to_end.embedding import embed_rows, predict_rows
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.models.end_to_end.sequences import load_sequences

pytestmark = pytest.mark.slow


def create_trainer():
    return Trainer(accelerator=ACCELERATOR, devices=1, barebones=True)


def fit_model(data, **settings):
    model = EndToEndModel(**{"projection_width": 32, "epochs": 8} | settings)
    create_trainer().fit(model, data)
    return model


def predict_test_rows(model, data, rows):
    """Return the test rows, and the model's predictions for them."""
    test_rows = rows[rows["split"] == "test"]
    predictions = pd.concat(create_trainer().predict(model, data)).set_index("id")
    return test_rows, predictions.loc[test_rows["id"]]


def compute_test_accuracy(rows, features, **settings):
    data = AffectData(rows, ["emotion"], features)
    test_rows, predictions = predict_test_rows(fit_model(data, **settings), data, rows)
    return accuracy_score(test_rows["emotion"], predictions["emotion"])


def create_rows(row_count):
    """Return rows of 11 speakers, of whom 3 are for testing and 3 for validation."""
    return assign_split(make_rows(row_count))


def write_frame_table(name, rows, sequences):
    table = pd.DataFrame(np.concatenate(sequences)).add_prefix("x")
    table.assign(id=np.repeat(rows["id"].to_numpy(), list(map(len, sequences)))).to_parquet(f"{name}.parquet")
    return FrameTable(path=Path(f"{name}.parquet"))


def add_recordings(rows, seed=0):
    rng = np.random.default_rng(seed)
    paths = [f"{seed}-{row_id}.wav" for row_id in rows["id"]]
    for path in paths:
        soundfile.write(path, rng.normal(0, 0.1, 640 * rng.integers(2, 36)), 16_000)
    return rows.assign(audio=paths)


def test_attentive_pooling_finds_the_one_informative_frame():
    rng, rows = np.random.default_rng(0), create_rows(660)
    # Column 0 marks one of 100 frames, and the label is the sign of column 1 in that frame.
    frames = rng.normal(size=(len(rows), 100, 2)) * [0.2, 1]
    marked_frames = np.arange(len(rows)), rng.integers(100, size=len(rows))
    frames[*marked_frames, 0] += 2
    rows["emotion"] = np.where(frames[*marked_frames, 1] > 0, "joy", "anger")
    features = {"face": write_frame_table("face", rows, frames)}
    settings = {"epochs": 12, "learning_rate": 0.01, "frozen_weight": 0}
    attentive, mean = (
        compute_test_accuracy(rows, features, pooling=name, **settings) for name in ("attentive", "mean")
    )
    assert attentive > max(0.85, mean + 0.15)


def test_cross_attention_relates_two_sequences():
    rng, rows = np.random.default_rng(0), create_rows(440)
    # The label says whether two signs agree, which no sum of a function of each sequence can express.
    signs = rng.choice([-1, 1], (2, len(rows)))
    rows["emotion"] = np.where(signs[0] == signs[1], "joy", "anger")
    features = {
        name: write_frame_table(name, rows, [rng.normal(sign, 0.5, (rng.integers(3, 9), 1)) for sign in name_signs])
        for name, name_signs in zip(("face", "hands"), signs, strict=True)
    }
    assert compute_test_accuracy(rows, features, fusion="cross_attention") > 0.95
    assert compute_test_accuracy(rows, features, fusion="project") < 0.8


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_fine_tuning_learns_word_order_that_the_frozen_encoder_hides(tiny, lora_rank):
    rng, rows = np.random.default_rng(0), create_rows(660)
    # Among random other words, every text has "good" and "bad" once, and the label is the first of the two.
    texts = [rng.permutation(["good", "bad", *rng.choice(["day", "very", "none"], 6)]).tolist() for _ in rows["id"]]
    rows["text"] = list(map(" ".join, texts))
    rows["emotion"] = ["joy" if words.index("good") < words.index("bad") else "anger" for words in texts]
    features = {"words": TextEncoder(tiny("bert"), trainable_layers="all")}
    frozen, tuned = (
        compute_test_accuracy(rows, features, lora_rank=lora_rank, encoder_learning_rate=rate, epochs=8)
        for rate in (0, 0.005)
    )
    assert tuned > max(0.9, frozen + 0.1)


def test_earlier_turn_predicts_the_label_and_a_later_turn_does_not(tiny):
    rng, rows = np.random.default_rng(0), create_rows(440)
    # Each row is a dialogue of three turns, in which only the middle one has a label.
    words = rng.choice(["good", "bad"], (2, len(rows)))
    rows = rows.assign(dialogue=rows["id"], turn=1, text="day")
    other_turns = [
        rows.assign(id=rows["id"] + f"-{turn}", turn=turn, text=texts, emotion=None, reply=None)
        for turn, texts in zip((0, 2), words, strict=True)
    ]
    manifest = pd.concat([rows.assign(emotion=words[0], reply=words[1]), *other_turns])
    feature = TextEncoder(tiny("bert"), trainable_layers="all", context_turns=2)
    data = AffectData(manifest, ["emotion", "reply"], {"words": feature})
    model = fit_model(data, encoder_learning_rate=0.003)
    test_rows, predictions = predict_test_rows(model, data, manifest[manifest["turn"] == 1])
    assert accuracy_score(test_rows["emotion"], predictions["emotion"]) > 0.95
    assert accuracy_score(test_rows["reply"], predictions["reply"]) < 0.65


def test_corpus_that_lacks_a_class_does_not_suppress_it():
    rows = create_rows(1100)
    # Four fifths of the training rows come from a corpus whose raters had to call anger sadness.
    lacks_anger = (rows["split"] == "train") & (np.arange(len(rows)) % 5 > 0)
    rows.loc[lacks_anger & (rows["emotion"] == "anger"), "emotion"] = "sadness"
    recalls = []
    for manifest in ({"full": rows[~lacks_anger], "partial": rows[lacks_anger]}, rows):
        data = AffectData(manifest, {"emotion": ["anger", "joy", "sadness"]}, {"ab": Columns(["a", "b"])})
        model = fit_model(data, learning_rate=0.01, class_weights=False)
        predictions = pd.concat(create_trainer().predict(model, data))
        predicted = predictions.set_index(predictions["id"].str.removeprefix("full/"))["emotion"]
        test_rows = rows[rows["split"] == "test"]
        recalls += recall_score(
            test_rows["emotion"], predicted[test_rows["id"]], labels=["anger"], average=None
        ).tolist()
    assert recalls[0] > 0.8
    assert recalls[1] < 0.3


def test_classes_votes_and_ratings_train_together_on_disjoint_rows():
    rng, rows = np.random.default_rng(0), create_rows(990)
    frames = [values + rng.normal(0, 0.1, (4, 3)) for values in rows[["a", "b", "c"]].to_numpy()]
    shares = 1 / (1 + np.exp(-2 * rows["c"]))
    rows["yes"] = rng.binomial(9, shares)
    rows["no"] = 9 - rows["yes"]
    labeled = rows.copy()
    for index, columns in enumerate((["emotion"], ["valence"], ["yes", "no"])):
        labeled[columns] = rows[columns].mask((rows["split"] == "train") & (rows.index % 3 != index))
    features, votes = {"face": write_frame_table("face", rows, frames)}, {"polite": {"yes": "yes", "no": "no"}}
    data = AffectData(labeled, ["emotion", "valence", "polite"], features, votes=votes, soft_labels=True)
    model = fit_model(data, frozen_weight=0, learning_rate=0.005, label_smoothing=0, calibrate=False)
    test_rows, predictions = predict_test_rows(model, data, rows)
    assert accuracy_score(test_rows["emotion"], predictions["emotion"]) > 0.85
    assert np.corrcoef(test_rows["valence"], predictions["valence"])[0, 1] > 0.9
    # The majority alone would give probabilities near 0 and 1.
    assert np.abs(predictions["polite_prob_yes"].to_numpy() - shares[test_rows.index]).mean() < 0.08


@pytest.mark.parametrize("speech_model", ["wav2vec2", "whisper"])
def test_prediction_does_not_depend_on_the_batch(tiny, speech_model):
    rng, rows = np.random.default_rng(0), add_recordings(create_rows(44))
    rows["dialogue"] = rows["speaker"]
    features = {
        "voice": SpeechEncoder(tiny(speech_model), trainable_layers=1),
        "words": TextEncoder(tiny("bert"), trainable_layers=1, context_turns=2),
        "face": write_frame_table("face", rows, [rng.normal(3, 1, (rng.integers(1, 9), 2)) for _ in rows.index]),
    }
    data = AffectData(rows, ["valence"], features, batch_size=4, **RAW_AUDIO)
    network = fit_model(data, fusion="cross_attention", epochs=1, learning_rate=0.01, max_seconds=1).network
    store = data.feature_store
    sequences = load_sequences(store, network, torch.device("cpu"))
    assert len(sequences.window_rows) > len(rows)

    def predict(indices):
        (outputs,) = predict_rows(network, embed_rows(network, sequences, indices), store.source).values()
        return outputs

    indices = np.arange(len(rows))
    assert_allclose(torch.cat([predict(indices[index : index + 1]) for index in indices]), predict(indices), atol=2e-3)


def test_cached_frozen_layers_give_the_uncached_result(tiny):
    # The windows consist of whole frames, so both fits sort them into the same batches.
    rows, results = add_recordings(create_rows(66)), []
    for max_frames_gb in (1, 1e-9):
        arguments = {"trainable_layers": 1, "max_frames_gb": max_frames_gb}
        features = {
            "voice": SpeechEncoder(tiny("wav2vec2"), **arguments),
            "words": TextEncoder(tiny("bert"), context_turns=1, **arguments),
        }
        data = AffectData(rows.assign(dialogue=rows["speaker"]), ["valence"], features, batch_size=8, **RAW_AUDIO)
        model = fit_model(data, epochs=1, frozen_weight=0, max_seconds=1, encoder_learning_rate=0.001)
        kinds = [source.kind for source in data.feature_store.sequence_sources.values()]
        assert kinds.count("hidden_states") == (2 if max_frames_gb == 1 else 0)
        results.append(predict_test_rows(model, data, rows)[1]["valence"])
    assert_allclose(*results, atol=0.001 * results[0].std())


def test_test_rows_do_not_influence_training(tiny):
    rng, rows = np.random.default_rng(0), add_recordings(create_rows(66))
    frames = rng.normal(size=(len(rows), 5, 2))
    is_test = (rows["split"] == "test").to_numpy()
    other_rows = add_recordings(assign_split(make_rows(66, seed=1)), seed=1).assign(text="very bad", valence=rows["a"])
    states = []
    for is_replaced in (np.zeros_like(is_test), is_test):
        manifest = rows.mask(pd.Series(is_replaced), other_rows, axis=0).assign(dialogue=rows.index // 22)
        features = {
            "voice": SpeechEncoder(tiny("whisper"), trainable_layers="all"),
            "words": TextEncoder(tiny("bert"), trainable_layers=1, context_turns=3),
            "face": write_frame_table("face", rows, frames + 9 * is_replaced[:, None, None]),
            "ab": Columns(["a", "b"]),
        }
        data = AffectData(manifest, ["emotion", "valence"], features, batch_size=8, **RAW_AUDIO)
        states.append(fit_model(data, epochs=2, balance=["class"]).network.get_trained_state())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_slowed_waveform_stays_within_the_limit_of_the_encoder(tiny):
    rows = add_recordings(create_rows(22))
    soundfile.write(rows["audio"][10], np.random.default_rng(9).normal(0, 0.1, 29 * 16_000), 16_000)
    features = {"voice": SpeechEncoder(tiny("whisper"), trainable_layers="all")}
    augment = {"speed": [0.8, 0.8], "probability": 1, "copies": 1}
    data = AffectData(rows, ["valence"], features, batch_size=2, augment=augment, **RAW_AUDIO)
    assert fit_model(data, epochs=1, max_seconds=30).best_epochs == [1]
