"""Reproduce 60 published scores of the FinnAffect study, and time them beside a plain PyTorch loop."""

from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import affectnet
from benchmarks.support.corpora import write_manifest
from benchmarks.support.harness import ROOT, Benchmark, run_benchmark, time_command
from benchmarks.support.plain_training import list_subset_widths, time_beside_baseline, time_mlp

# Lexicon, morphosyntax, sentiment and the other rating, for colloquial and for standardised transcripts.
COLLOQUIAL_WIDTHS, STANDARDISED_WIDTHS = [36, 106, 3, 1], [36, 107, 3, 1]
TRANSCRIPT_STYLES = {"cf": ("colloquial", "o"), "sf": ("standardised", "^")}


def join_published_scores(run: affectnet.Run, published_path: Path) -> pd.DataFrame:
    """Return the published scores that need no private features, with the run's in the column ``reproduced``."""
    fold_scores = run.results.query("split == 'test' and metric == 'ccc' and fold != 'all'")
    reproduced = fold_scores.groupby(["target", "features"])["value"].mean()
    scores = pd.read_csv(published_path)
    scores = scores[~scores["features"].str.contains("modernbert|exhubert|egemaps")]
    standardised_names = scores["features"].str.replace(r"lexicon|lingnorm|finnsentiment", r"\g<0>_sf", regex=True)
    names = scores["features"].where(scores["transcript"] == "cf", standardised_names)
    return scores.assign(reproduced=[reproduced[key] for key in zip(scores["target"], names, strict=True)])


def plot_scores(scores: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(4.8, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.axline((0.2, 0.2), slope=1, color="grey", linewidth=0.8)
    for (target, transcript), rows in scores.groupby(["target", "transcript"]):
        style, marker = TRANSCRIPT_STYLES[transcript]
        color = "C0" if target == "valence" else "C1"
        axes.plot(rows["test_ccc"], rows["reproduced"], marker + color, alpha=0.7, label=f"{target}, {style}")
    axes.set(xlabel="Published test CCC", ylabel="affectnet's test CCC", aspect="equal", title="Means over five folds")
    axes.legend()
    figure.savefig(path, dpi=110)


def measure_reproduction(benchmark: Benchmark) -> None:
    corpus_directory, run_directory = benchmark.corpora_directory / "finnaffect", benchmark.create_directory("run")
    epoch_count = benchmark.select_size(50, 1)
    run_study = partial(
        time_command,
        "ablate",
        f"--config={ROOT}/configs/finnaffect/text_ablation.yaml",
        f"--config={ROOT}/configs/protocols/finnaffect.yaml",
        f"--data.manifest={write_manifest(benchmark, 'finnaffect')}",
        f"--trainer.max_epochs={epoch_count}",
        f"--out={run_directory}",
        FINNAFFECT=corpus_directory,
    )
    # The rating alone is the same model for both transcripts, so neither side trains it twice.
    widths = sorted(list_subset_widths(COLLOQUIAL_WIDTHS) + list_subset_widths(STANDARDISED_WIDTHS))[1:] * 2
    time_mlp(128, 1)  # Warm-up.
    usage, baseline_seconds = time_beside_baseline(run_study, lambda width: time_mlp(width, epoch_count), widths, 6)
    benchmark.record_speedup("60 scores", usage.seconds, baseline_seconds, 10)

    scores = join_published_scores(affectnet.Run(run_directory), corpus_directory / "published_results.csv")
    plot_scores(scores, benchmark.work_directory / "finnaffect-reproduction.png")
    benchmark.record("Mean absolute difference", (scores["reproduced"] - scores["test_ccc"]).abs().mean(), maximum=0.02)
    benchmark.record("Correlation", scores["reproduced"].corr(scores["test_ccc"]), 0.97)


if __name__ == "__main__":
    run_benchmark("finnaffect", __doc__, {"reproduction": measure_reproduction})
