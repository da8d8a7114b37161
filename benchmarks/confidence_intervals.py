"""Measure the coverage of the 95% confidence intervals by simulation, and their false positive rate on noise.

Simulated speakers differ in their targets, and in how well each model predicts them. The true values come from
200,000 speakers. With dialogues, half of that variance lies between the dialogues.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import affectnet
from affectnet.data.targets import make_target
from affectnet.evaluation.clusters import assign_clusters, find_strata, get_clusters
from affectnet.evaluation.contributions import compute_interaction_index
from affectnet.evaluation.jackknife import Jackknife, create_jackknife
from affectnet.evaluation.resampling import VALUE
from affectnet.features import Columns
from benchmarks.support.harness import Benchmark, run_benchmark

# Ratings, balanced classes and imbalanced classes.
CLASS_PRIORS: tuple[tuple[float, ...], ...] = ((), (0.25,) * 4, (0.5, 0.25, 0.15, 0.1))
# The SD between speakers over that within them.
SPEAKER_EFFECTS = (0, 0.4, 0.8)
# For the models on feature a, feature b and both: the slope on the rating, and the log odds of knowing the class.
SLOPES, LOG_ODDS = (0.7, 0.4, 0.85), (0.7, -0.7, 2.0)
MIN_COVERAGE, MAX_COVERAGE, MAX_FALSE_POSITIVE_RATE = 0.92, 0.98, 0.07


@dataclass(frozen=True)
class Population:
    """A distribution of targets and of three models' predictions. Without ``class_priors``, the targets are ratings."""

    speaker_effect: float
    class_priors: tuple[float, ...]
    has_signal: bool

    def sample(self, factors: list[np.ndarray], random: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the targets and each model's predictions. ``factors`` has each row's speaker, and any dialogue."""
        row_count = len(factors[0])

        def sample_effects(*shape: int) -> np.ndarray:
            effects = [random.normal(size=(levels.max() + 1, *shape))[levels] for levels in factors]
            return self.speaker_effect * np.sum(effects, axis=0) / np.sqrt(len(factors))

        def sample_ratings() -> np.ndarray:
            return sample_effects() + random.normal(size=row_count)

        def sample_labels() -> np.ndarray:
            return (np.log(self.class_priors) + sample_effects(4) + random.gumbel(size=(row_count, 4))).argmax(1)

        if not self.class_priors:
            targets, shared_error = sample_ratings(), sample_ratings()
            signals = (self.has_signal * slope * targets for slope in SLOPES)
            return targets, [signal + 0.5 * (shared_error + sample_ratings()) for signal in signals]
        targets, shared_log_odds = sample_labels(), sample_effects()
        predictions = []
        for log_odds in LOG_ODDS:
            probability = self.has_signal * expit(log_odds + shared_log_odds + sample_effects())
            predictions.append(np.where(probability > random.random(row_count), targets, sample_labels()))
        return targets, predictions

    def estimate_statistics(
        self, factors: list[np.ndarray], jackknife: Jackknife, random: np.random.Generator
    ) -> dict[tuple[str, str], np.ndarray]:
        """Return the jackknife estimates on a new sample, by metric and statistic."""
        targets, model_predictions = self.sample(factors, random)
        scores = [jackknife.estimate_chance_levels(targets)]
        scores += [jackknife.estimate_metrics(targets, predictions) for predictions in model_predictions]
        estimates = {}
        for metric in scores[0]:
            subset_scores = np.stack([score[metric] for score in scores])
            estimates[metric, "score"] = subset_scores[1]
            estimates[metric, "difference"] = subset_scores[1] - subset_scores[2]
            estimates[metric, "Shapley value"] = compute_interaction_index(subset_scores, 0)
        return estimates


def make_speaker_rows(speaker_count: int, is_equal: bool) -> pd.DataFrame:
    sizes = np.full(speaker_count, 30) if is_equal else np.geomspace(10, 80, speaker_count).astype(int)
    return pd.DataFrame({"speaker": np.repeat(np.arange(speaker_count), sizes)})


def make_dialogue_rows(dialogue_count: int, speakers_each: int, turn_count: int = 30) -> pd.DataFrame:
    """Return dialogues that share no speaker."""
    dialogues, turns = np.divmod(np.arange(dialogue_count * turn_count), turn_count)
    return pd.DataFrame({"speaker": dialogues * speakers_each + turns % speakers_each, "dialogue": dialogues})


def make_crossed_rows(dialogue_count: int, speaker_shares: np.ndarray, turn_count: int = 30) -> pd.DataFrame:
    """Return dialogues whose turns are drawn from one cast, in proportion to ``speaker_shares``."""
    dialogues = np.repeat(np.arange(dialogue_count), turn_count)
    shares = speaker_shares / speaker_shares.sum()
    speakers = np.random.default_rng(0).choice(len(shares), len(dialogues), p=shares)
    return pd.DataFrame({"speaker": speakers, "dialogue": dialogues})


def make_corpus_rows(*speaker_counts: int) -> pd.DataFrame:
    rows = make_speaker_rows(sum(speaker_counts), is_equal=True)
    return rows.assign(corpus=np.repeat(np.arange(len(speaker_counts)), speaker_counts)[rows["speaker"]])


DESIGNS = {
    "speakers": [make_speaker_rows(*pair) for pair in product((4, 5, 10, 30), (True, False))],
    "dialogues": [make_dialogue_rows(*pair) for pair in product((4, 12, 30), (2, 5))],
    "crossed": [
        make_crossed_rows(12, np.ones(5)),
        make_crossed_rows(30, np.ones(10)),
        make_crossed_rows(100, np.r_[np.full(6, 25), np.ones(30)], turn_count=10),  # A series' cast, as in MELD.
    ],
    "corpora": [make_corpus_rows(*counts) for counts in ((5, 5), (4, 10, 30), (2, 4, 24), (1, 10, 10))],
}


def simulate_intervals(benchmark: Benchmark, population: Population, design: str) -> Iterator[dict[str, Any]]:
    """Yield the coverage and the rate of significant results, for each layout of ``design``, metric and statistic."""
    random = np.random.default_rng(0)
    target = make_target("", [str(index) for index in range(len(population.class_priors))])
    all_speakers = np.repeat(np.arange(benchmark.select_size(200_000, 100)), 10)
    true_values = population.estimate_statistics([all_speakers], create_jackknife(target, all_speakers), random)
    for rows in DESIGNS[design]:
        factors = list(rows.filter(["speaker", "dialogue"]).to_numpy().T)
        clusters = get_clusters(assign_clusters(rows.astype({"speaker": str})))
        jackknife = create_jackknife(target, clusters, strata=find_strata(rows))
        bounds = {key: list[tuple[float, float]]() for key in true_values}
        for _ in range(benchmark.select_size(4000 if design == "speakers" else 300, 1)):
            for (metric, statistic), estimate in population.estimate_statistics(factors, jackknife, random).items():
                if statistic == "score":
                    interval = jackknife.compute_score_interval(estimate, metric, 0)
                else:
                    interval = jackknife.compute_difference_interval(estimate)
                bounds[metric, statistic].append((interval["low"], interval["high"]))
        for (metric, statistic), intervals in bounds.items():
            (low, high), value = np.array(intervals).T, true_values[metric, statistic][VALUE]
            shows_gain = high < 0 if metric == "rmse" else low > 0
            is_significant = (low > 0) | (high < 0) if statistic == "difference" else shows_gain
            coverage = ((low <= value) & (value <= high)).mean()
            yield {"statistic": statistic, "coverage": coverage, "significant": is_significant.mean()}


def measure_design(design: str, benchmark: Benchmark) -> None:
    def simulate_populations(has_signal: bool) -> pd.DataFrame:
        populations = (Population(*pair, has_signal) for pair in product(SPEAKER_EFFECTS, CLASS_PRIORS))
        return pd.DataFrame(row for item in populations for row in simulate_intervals(benchmark, item, design))

    coverage = simulate_populations(has_signal=True)["coverage"]
    benchmark.record(f"{design}: mean coverage", coverage.mean())
    benchmark.record(f"{design}: lowest coverage", coverage.min(), MIN_COVERAGE)
    # The two-way variance is at least either one-way variance, so it is conservative where neither has an effect.
    benchmark.record(f"{design}: highest coverage", coverage.max(), None, None if design == "crossed" else MAX_COVERAGE)
    false_positives = simulate_populations(has_signal=False).query("statistic != 'score'")["significant"]
    benchmark.record(f"{design}: highest false positive rate", false_positives.max(), None, MAX_FALSE_POSITIVE_RATE)


def ablate_noise(benchmark: Benchmark, rows: pd.DataFrame, seed: int) -> Iterator[tuple[str, bool]]:
    """Run ``ablate`` on two features of 2 or 16 random columns, and yield whether each statistic is significant."""
    random, width = np.random.default_rng(seed), (2, 16)[seed % 2]
    values = random.normal(size=(len(rows), 2 * width + 2))
    if "dialogue" in rows:
        values += random.normal(size=(rows["dialogue"].nunique(), values.shape[1]))[rows["dialogue"]]
    columns = [f"x{index}" for index in range(2 * width)]
    rows = rows.join(pd.DataFrame(values, columns=[*columns, "rating", "label"]))
    rows["label"] = pd.qcut(rows["label"], 4, list("abcd")).astype(str)
    features: dict[str, Any] = {"words": Columns(columns[:width]), "voice": Columns(columns[width:])}
    data, directory = affectnet.AffectData(rows, ["rating", "label"], features), benchmark.create_directory("run")
    statistics = affectnet.ablate(data, affectnet.LinearProbe(), out=directory, report=False).statistics
    for row in statistics["result"].query("metric in ['ccc', 'wf1']").itertuples():
        yield "score", row.low > row.baseline
    yield from (("Shapley value", low > 0) for low in statistics["shapley"]["low"])
    yield from (("difference", p < 0.05) for p in statistics["differences"]["p"])


def measure_whole_runs(benchmark: Benchmark) -> None:
    layouts = {
        "10 speakers": make_speaker_rows(10, is_equal=True),
        "12 dialogues": make_dialogue_rows(12, 5),
        "12 crossed dialogues": make_crossed_rows(12, np.ones(5)),
    }
    for name, rows in layouts.items():
        seeds = range(benchmark.select_size(30, 1))
        outcomes = pd.DataFrame(outcome for seed in seeds for outcome in ablate_noise(benchmark, rows, seed))
        for statistic, rate in outcomes.groupby(0)[1].mean().items():
            benchmark.record(f"{name}, {statistic}: false positive rate", rate, maximum=MAX_FALSE_POSITIVE_RATE)


if __name__ == "__main__":
    parts = {design: partial(measure_design, design) for design in DESIGNS}
    run_benchmark("confidence_intervals", __doc__, {**parts, "runs": measure_whole_runs})
