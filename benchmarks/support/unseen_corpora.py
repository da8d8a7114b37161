"""Scores of the ready model on the development corpora, which it is not trained on, with 95% intervals."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from affectnet import Predictor
from affectnet.data.labels.emotions import canonicalize_emotions
from affectnet.evaluation.clusters import find_strata
from affectnet.evaluation.jackknife import ClassificationJackknife
from affectnet.evaluation.resampling import VALUE
from benchmarks.support import degradations
from benchmarks.support.corpora import read_corpus
from benchmarks.support.harness import Benchmark

CORPORA = ("nemo", "ased", "urdu", "emovo")
EMOTIONS = ["anger", "disgust", "fear", "happiness", "neutral", "sadness", "surprise"]
SHARED_EMOTIONS = ["anger", "happiness", "neutral", "sadness"]
# URDU's speakers have one class each, which speaker normalisation removes.
CENTERED_CORPORA = ("nemo", "ased", "emovo")
DEGRADATIONS = {
    "a telephone band": degradations.filter_telephone_band,
    "noise at 10 dB": degradations.add_pink_noise,
}
CALIBRATION_BIN_COUNT = 10
BOOTSTRAP_COUNT = 1000


class Score(NamedTuple):
    """An estimate with its 95% interval, which is NaN for fewer than four speakers."""

    value: float
    low: float
    high: float


def read_development_rows(benchmark: Benchmark) -> pd.DataFrame:
    """Return the rows of ``CORPORA``, with the columns corpus, audio, speaker, gender and emotion."""
    tables = []
    for corpus in CORPORA:
        rows = read_corpus(benchmark, corpus)
        if "gender" not in rows:  # The speaker ids are such as SF1 in URDU, and f1 in EMOVO.
            rows["gender"] = np.where(rows["speaker"].str.contains("f", case=False), "female", "male")
        emotions = canonicalize_emotions(rows["emotion"])
        tables.append(rows.assign(corpus=corpus, speaker=f"{corpus}/" + rows["speaker"], emotion=emotions))
    return pd.concat(tables, ignore_index=True)[["corpus", "audio", "speaker", "gender", "emotion"]]


def add_probabilities(
    predictor: Predictor, rows: pd.DataFrame, center: Literal["speaker"] | None = None
) -> pd.DataFrame:
    """Return ``rows`` with a column for each of ``EMOTIONS``. An unscored row gets equal probabilities."""
    table = predictor.predict(rows[["audio", "speaker"]], whole=True, center=center)
    probabilities = table[[f"emotion_prob_{emotion}" for emotion in EMOTIONS]].fillna(1 / len(EMOTIONS))
    return rows.assign(**dict(zip(EMOTIONS, probabilities.to_numpy().T, strict=True)))


def scale_logits(rows: pd.DataFrame, factor: float) -> pd.DataFrame:
    """Return ``rows`` with the probabilities of logits that are multiplied by ``factor``, the inverse temperature."""
    probabilities = special.softmax(factor * np.log(rows[EMOTIONS].to_numpy()), axis=1)
    return rows.assign(**dict(zip(EMOTIONS, probabilities.T, strict=True)))


def fit_logit_factor(rows: pd.DataFrame) -> float:
    """Return the factor of ``scale_logits`` that minimises the log loss, with equal weights for the corpora."""
    is_label = rows["emotion"].to_numpy()[:, None] == np.array(EMOTIONS, object)

    def compute_log_loss(factor: float) -> float:
        likelihoods = scale_logits(rows, factor)[EMOTIONS].to_numpy()[is_label]
        return -pd.Series(np.log(likelihoods)).groupby(rows["corpus"].to_numpy()).mean().mean()

    return float(optimize.minimize_scalar(compute_log_loss, bounds=(0.05, 5)).x)


def cross_calibrate(rows: pd.DataFrame) -> pd.DataFrame:
    """Return ``rows`` with each corpus's temperature fitted on the other corpora."""
    return pd.concat(
        scale_logits(held_out, fit_logit_factor(rows.drop(held_out.index))) for _, held_out in rows.groupby("corpus")
    )


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE) of the top class, in bins of equal width.

    >>> round(compute_calibration_error(np.array([0.95, 0.95, 0.55, 0.55]), np.array([1, 0, 1, 1])), 3)
    0.45
    """
    bins = (confidences * CALIBRATION_BIN_COUNT).astype(int).clip(max=CALIBRATION_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(bins))


def score_calibration(rows: pd.DataFrame) -> Score:
    """Return the mean of the corpora's ECE over all seven classes, with a bootstrap interval over speakers."""
    rng, samples = np.random.default_rng(0), []
    for _, corpus_rows in rows.groupby("corpus"):
        confidences = corpus_rows[EMOTIONS].max(axis=1).to_numpy()
        is_correct = (corpus_rows[EMOTIONS].idxmax(axis=1) == corpus_rows["emotion"]).to_numpy()
        speakers = list(corpus_rows.groupby("speaker").indices.values())
        draws = [range(len(speakers)), *rng.integers(len(speakers), size=(BOOTSTRAP_COUNT, len(speakers)))]
        selections = (np.concatenate([speakers[index] for index in draw]) for draw in draws)
        samples.append([compute_calibration_error(confidences[index], is_correct[index]) for index in selections])
    value, *replicates = np.mean(samples, axis=0)
    # Resampling inflates this metric, so the replicates give only the width of the interval.
    margin = stats.norm.ppf(0.975) * np.std(replicates)
    return Score(value, max(value - margin, 0), value + margin)


def score_uar(rows: pd.DataFrame, emotions: Sequence[str], degraded_rows: pd.DataFrame | None = None) -> Score:
    """Return the mean of the corpora's UAR, with a jackknife interval over speakers.

    Args:
        rows: The result of ``add_probabilities``.
        emotions: The classes whose rows are scored, and among which the most probable is the prediction.
        degraded_rows: The same rows with other probabilities. The score is then the UAR that they lose.
    """
    rows = rows[rows["emotion"].isin(emotions)]
    jackknife = ClassificationJackknife(pd.factorize(rows["speaker"])[0], len(emotions), strata=find_strata(rows))
    labels = pd.Index(emotions).get_indexer(rows["emotion"])

    def estimate_uar(table: pd.DataFrame) -> np.ndarray:
        return jackknife.estimate_metrics(labels, table.loc[rows.index, list(emotions)].to_numpy().argmax(1))["uar"]

    estimate = estimate_uar(rows)
    if degraded_rows is None:
        return Score(estimate[VALUE], **jackknife.compute_score_interval(estimate, "uar", 1 / len(emotions)))
    loss = estimate - estimate_uar(degraded_rows)
    return Score(loss[VALUE], **jackknife.compute_difference_interval(loss))


def tabulate_scores(benchmark: Benchmark, predictor: Predictor) -> pd.DataFrame:
    """Return a table of ``Score``, indexed by name, with the columns all, female and male."""
    scores = {}
    for name, rows, compute_score in _iter_tests(benchmark, predictor):
        groups = {"all": rows} | {gender: rows[rows["gender"] == gender] for gender in ("female", "male")}
        scores[name] = {group: compute_score(group_rows) for group, group_rows in groups.items()}
    return pd.DataFrame.from_dict(scores, orient="index")


def _iter_tests(
    benchmark: Benchmark, predictor: Predictor
) -> Iterator[tuple[str, pd.DataFrame, Callable[[pd.DataFrame], Score]]]:
    """Yield each test's name, its rows, and the function that scores any subset of them."""
    rows = add_probabilities(predictor, read_development_rows(benchmark))
    shared_rows = rows[rows["emotion"].isin(SHARED_EMOTIONS)]
    score_shared = partial(score_uar, emotions=SHARED_EMOTIONS)
    yield "Four classes, mean UAR", shared_rows, score_shared
    for corpus, corpus_rows in shared_rows.groupby("corpus", sort=False):
        yield f"Four classes, {corpus}", corpus_rows, score_shared

    centered_rows = add_probabilities(predictor, shared_rows[shared_rows["corpus"].isin(CENTERED_CORPORA)], "speaker")
    yield "Four classes with --center speaker, mean UAR without urdu", centered_rows, score_shared
    for corpus, count in ("nemo", "Six"), ("emovo", "Seven"):
        corpus_rows = rows[rows["corpus"] == corpus]
        yield f"{count} classes, {corpus}", corpus_rows, partial(score_uar, emotions=sorted({*corpus_rows["emotion"]}))
    yield "Expected calibration error", cross_calibrate(rows), score_calibration

    for name, degrade in DEGRADATIONS.items():
        manifest = degradations.write_degraded_clips(shared_rows, degrade, benchmark.create_directory("degraded"))
        degraded_rows = add_probabilities(predictor, manifest)
        yield f"UAR lost to {name}", shared_rows, partial(score_shared, degraded_rows=degraded_rows)
