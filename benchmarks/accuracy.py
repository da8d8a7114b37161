"""Measure the default model's test scores. They are recomputed from the predictions, and averaged over three seeds."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score, f1_score

import affectnet
from affectnet.features import Columns, Context, FeatureTable
from benchmarks.support.corpora import (
    create_speech_encoder,
    create_text_encoder,
    get_finnaffect_table_paths,
    read_corpus,
)
from benchmarks.support.harness import Benchmark, run_benchmark

type Metric = Callable[[np.ndarray, np.ndarray], float]

compute_weighted_f1 = partial(f1_score, average="weighted")
DIALOGUE_EMOTIONS = ("anger", "happiness", "neutral", "sadness", "surprise")
# As many training turns as IEMOCAP has, and enough test turns to resolve one point of F1.
DIALOGUE_COUNTS, TURN_COUNT = {"train": 100, "dev": 30, "test": 100}, 50
SPEAKER_CHANGE_PROBABILITY, MOOD_CHANGE_PROBABILITY = 0.7, 0.05


def compute_ccc(targets: np.ndarray, predictions: np.ndarray) -> float:
    covariance = np.cov(targets, predictions, bias=True)
    return float(2 * covariance[0, 1] / (covariance.trace() + (targets.mean() - predictions.mean()) ** 2))


def compute_fold_scores(benchmark: Benchmark, data: affectnet.AffectData, metric: Metric) -> pd.Series:
    """Return the test score by fold, ``all`` included, as a mean over the seeds."""
    scores = []
    for seed in range(benchmark.select_size(3, 1)):
        run = affectnet.fit(data, out=benchmark.create_directory("run"), seed=seed, report=False)
        folds = run.predictions.query("split == 'test'").groupby("fold")
        scores.append({fold: metric(rows["truth"].to_numpy(), rows["prediction"].to_numpy()) for fold, rows in folds})
    return pd.DataFrame(scores).mean()


def measure_finnaffect(benchmark: Benchmark) -> None:
    rows = read_corpus(benchmark, "finnaffect")
    text: dict[str, Any] = {name: FeatureTable(path) for name, path in get_finnaffect_table_paths(benchmark).items()}
    for name, target, features, minimum in [
        ("valence from text and arousal", "valence", text | {"arousal": Columns(["arousal"])}, 0.42),
        ("valence from text", "valence", text, 0.29),
        ("arousal from text and valence", "arousal", text | {"valence": Columns(["valence"])}, 0.42),
    ]:
        scores = compute_fold_scores(benchmark, affectnet.AffectData(rows, [target], features), compute_ccc)
        # The test set is fixed, so each fold is a single model.
        benchmark.record(f"FinnAffect {name}: CCC", scores["all"], minimum, single_models=scores.drop("all").mean())


def measure_emodb(benchmark: Benchmark) -> None:
    features: dict[str, Any] = {"voice": create_speech_encoder(benchmark, "small")}
    data = affectnet.AffectData(read_corpus(benchmark, "emodb"), ["emotion"], features)
    benchmark.record("EmoDB: UAR", compute_fold_scores(benchmark, data, balanced_accuracy_score)["all"], 0.94)


def compute_context_scores(benchmark: Benchmark, rows: pd.DataFrame) -> tuple[float, float]:
    """Return the weighted F1 of the text encoder without and with dialogue context."""
    words: dict[str, Any] = {"words": create_text_encoder(benchmark)}
    without_context, with_context = (
        compute_fold_scores(benchmark, affectnet.AffectData(rows, ["emotion"], features), compute_weighted_f1)["all"]
        for features in (words, words | {"before": Context("words")})
    )
    return without_context, with_context


def measure_meld(benchmark: Benchmark) -> None:
    without_context, with_context = compute_context_scores(benchmark, read_corpus(benchmark, "meld"))
    benchmark.record("MELD: weighted F1", without_context, 0.62)
    benchmark.record("MELD with context: weighted F1", with_context, 0.633)


def generate_dialogues(meld: pd.DataFrame, mood_share: float, dialogue_counts: dict[str, int]) -> pd.DataFrame:
    """Generate two-person dialogues from the sentences of the same split of MELD.

    A turn's emotion is its speaker's mood with probability ``mood_share``, and random otherwise. Half of all mood
    changes adopt the partner's mood.
    """
    random, turns = np.random.default_rng(0), []
    sentences = {key: texts.to_numpy() for key, texts in meld.groupby(["split", "emotion"])["text"]}
    for split, dialogue_count in dialogue_counts.items():
        for dialogue in (f"{split}{index}" for index in range(dialogue_count)):
            moods, speaker = random.choice(DIALOGUE_EMOTIONS, 2), 0
            for turn in range(TURN_COUNT):
                emotion = moods[speaker] if random.random() < mood_share else random.choice(DIALOGUE_EMOTIONS)
                text = random.choice(sentences[split, emotion])
                turns.append((split, dialogue, turn, f"{dialogue}-{speaker}", text, emotion))
                if random.random() < SPEAKER_CHANGE_PROBABILITY:
                    speaker = 1 - speaker
                if random.random() < MOOD_CHANGE_PROBABILITY:
                    moods[speaker] = moods[1 - speaker] if random.random() < 0.5 else random.choice(DIALOGUE_EMOTIONS)
    return pd.DataFrame(turns, columns=["split", "dialogue", "turn", "speaker", "text", "emotion"])


def measure_generated_dialogues(benchmark: Benchmark) -> None:
    meld = read_corpus(benchmark, "meld")
    if benchmark.is_tiny:  # A sample of MELD lacks some emotions in some splits.
        pairs = pd.DataFrame(product(DIALOGUE_COUNTS, DIALOGUE_EMOTIONS), columns=["split", "emotion"])
        meld = pairs.assign(text=meld["text"])
    dialogue_counts = benchmark.select_size(DIALOGUE_COUNTS, dict.fromkeys(DIALOGUE_COUNTS, 3))
    for name, mood_share, min_gain in [("with lasting moods", 0.9, 0.1), ("without moods", 0.0, -0.01)]:
        rows = generate_dialogues(meld, mood_share, dialogue_counts)
        without_context, with_context = compute_context_scores(benchmark, rows)
        gain = with_context - without_context
        benchmark.record(f"Dialogues {name}: gain from context", gain, min_gain, without_context=without_context)


if __name__ == "__main__":
    parts = {
        "finnaffect": measure_finnaffect,
        "meld": measure_meld,
        "dialogues": measure_generated_dialogues,
        "emodb": measure_emodb,
    }
    run_benchmark("accuracy", __doc__, parts)
