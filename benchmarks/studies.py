"""Time an ablation of seven features at the FinnAffect paper's widths, and compare the probe with the default model.

affectnet's time is the whole command's. The baselines' covers only training and scoring.
"""

import inspect
import time
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import Ridge

import affectnet
from benchmarks.support.corpora import make_finnaffect_features, write_manifest
from benchmarks.support.harness import (
    ROOT,
    Benchmark,
    ResourceUsage,
    format_data_options,
    get_pooled_score,
    run_benchmark,
    time_command,
)
from benchmarks.support.plain_training import SPLIT_SIZES, list_subset_widths, time_beside_baseline, time_mlp

PUBLIC_WIDTHS = (36, 106, 3, 1)
# Random tables replace the features that are not public.
PRIVATE_WIDTHS = {"modernbert": 1024, "exhubert": 1024, "egemaps": 88}
PENALTIES = inspect.signature(affectnet.LinearProbe).parameters["penalties"].default


def time_ridge(input_width: int) -> float:
    """Return scikit-learn's seconds to fit and validate each of the probe's penalties on one fold."""
    random = np.random.default_rng(0)
    train, val, test = (random.standard_normal((size, input_width), np.float32) for size in SPLIT_SIZES)
    targets = random.standard_normal(len(train), np.float32)
    start = time.perf_counter()
    for penalty in PENALTIES:
        model = Ridge(penalty * input_width).fit(train, targets)
        model.predict(val)
    model.predict(test)
    return time.perf_counter() - start


def make_ablation_command(benchmark: Benchmark, random_widths: dict[str, int], *options: str) -> partial[ResourceUsage]:
    data_options = format_data_options(
        manifest=write_manifest(benchmark, "finnaffect"),
        targets=["valence"],
        features=make_finnaffect_features(benchmark, **random_widths),
    )
    return partial(time_command, "ablate", *options, *data_options, f"--out={benchmark.create_directory('run')}")


def measure_network_speed(benchmark: Benchmark) -> None:
    has_gpu = torch.cuda.is_available()
    epoch_count = benchmark.select_size(50 if has_gpu else 3, 1)
    random_widths = benchmark.select_size(PRIVATE_WIDTHS, {})
    options = (f"--config={ROOT}/configs/protocols/finnaffect.yaml", f"--trainer.max_epochs={epoch_count}")
    widths = list_subset_widths([*PUBLIC_WIDTHS, *random_widths.values()])
    time_mlp(128, 1)  # Warm-up.
    usage, baseline_seconds = time_beside_baseline(
        make_ablation_command(benchmark, random_widths, *options),
        lambda width: time_mlp(width, epoch_count),
        widths,
        sample_size=4 if has_gpu or benchmark.is_tiny else 16,
    )
    benchmark.record_speedup(f"Networks, {epoch_count} epochs", usage.seconds, baseline_seconds, 50 if has_gpu else 3)
    benchmark.record("Networks: peak GB", usage.peak_gb, maximum=None if has_gpu else 4)


def measure_probe_speed(benchmark: Benchmark) -> None:
    random_widths = benchmark.select_size(PRIVATE_WIDTHS, {})
    widths = list_subset_widths([*PUBLIC_WIDTHS, *random_widths.values()])
    run_study = make_ablation_command(benchmark, random_widths, "--model=LinearProbe")
    usage, baseline_seconds = time_beside_baseline(run_study, time_ridge, widths, sample_size=8)
    benchmark.record_speedup("LinearProbe", usage.seconds, baseline_seconds, 5)
    benchmark.record("LinearProbe: peak GB", usage.peak_gb, maximum=4)


def measure_probe_agreement(benchmark: Benchmark) -> None:
    """Compare the two models on the 15 combinations of FinnAffect's public features."""
    validation_scores, shapley_values = {}, {}
    for model in ("AffectModel", "LinearProbe"):
        make_ablation_command(benchmark, {}, f"--model={model}", "--report=false")()
        run = affectnet.Run(benchmark.work_directory / "run")
        benchmark.record(f"{model}: CCC", get_pooled_score(run, "ccc"))
        validation_scores[model] = run.statistics["summary"].query("selects").set_index("features")["val_mean"]
        shapley_values[model] = run.statistics["shapley"].set_index("feature")["value"]
    benchmark.record("Rank correlation on validation", pd.DataFrame(validation_scores).corr("spearman").iloc[0, 1])
    difference = shapley_values["AffectModel"] - shapley_values["LinearProbe"]
    benchmark.record("Largest difference in Shapley values", difference.abs().max())


if __name__ == "__main__":
    parts = {"networks": measure_network_speed, "probe": measure_probe_speed, "agreement": measure_probe_agreement}
    run_benchmark("studies", __doc__, parts)
