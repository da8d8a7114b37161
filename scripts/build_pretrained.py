"""Rebuild the ready model: fit configs/pretrained.yaml, calibrate the result, export it, and write its card.

Run it from a clone, as ``python -m scripts.build_pretrained --corpora DIR``. Other options are passed to ``fit``.
"""

import json
import math
from argparse import ArgumentParser
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from safetensors.torch import load_file, save_file

import affectnet
from affectnet.cli import main
from affectnet.runs.exports import INDEX_FILE, MODEL_CARD_FILE, PRETRAINED_DIRECTORY, WEIGHTS_FILE
from benchmarks.support import unseen_corpora
from benchmarks.support.corpora import read_corpus
from benchmarks.support.harness import ROOT, Benchmark, format_data_options

# The maximum number of clips from each training corpus. All of CREMA-D would outweigh the other languages.
MAX_CLIP_COUNT = 2500
TRAINING_CORPORA = ("cremad", "banglaser", "emodb")
# The members' probabilities are averaged, so the factor for their mean is only an estimate of that for each member.
CALIBRATION_ROUND_COUNT = 2
LOGIT_FACTOR_KEY = "stacks.0.output.logit_factor"
# The median and the 95% quantile of the utterances into which long recordings are segmented. Those of the training
# clips, about 1.5 and 2.7 s, would cut most sentences.
UTTERANCE_SECONDS = (3.0, 5.0)
CARD_TEMPLATE = Path(__file__).with_name("pretrained_card.md.jinja")


def write_training_manifest(benchmark: Benchmark, corpus: str) -> Path:
    """Write a seeded sample of the rows of ``corpus`` that have one of the model's emotions."""
    rows = read_corpus(benchmark, corpus)
    rows = rows[rows["emotion"].isin(unseen_corpora.EMOTIONS)]
    indices = np.sort(np.random.default_rng(0).permutation(len(rows))[:MAX_CLIP_COUNT])
    path = benchmark.work_directory / f"{corpus}.csv"
    rows.iloc[indices][["id", "audio", "speaker", "emotion"]].to_csv(path, index=False)
    return path


def calibrate_export(directory: Path, rows: pd.DataFrame, cache_directory: Path) -> float:
    """Divide the logits of the model in ``directory`` by the temperature that fits ``rows``, and return it."""
    temperature, weights_path = 1.0, directory / WEIGHTS_FILE
    for _ in range(CALIBRATION_ROUND_COUNT):
        predictor = affectnet.Predictor(directory, cache_dir=cache_directory)
        factor = unseen_corpora.fit_logit_factor(unseen_corpora.add_probabilities(predictor, rows))
        weights = {key: tensor.clone() for key, tensor in load_file(weights_path).items()}
        weights[LOGIT_FACTOR_KEY] *= factor
        mode = weights_path.stat().st_mode
        save_file(weights, weights_path)
        weights_path.chmod(mode)  # safetensors creates files that only their owner can read.
        temperature /= factor
    return temperature


def set_utterance_durations(directory: Path) -> None:
    index = json.loads((directory / INDEX_FILE).read_bytes())
    index["data"]["clip_seconds"][1:] = UTTERANCE_SECONDS
    (directory / INDEX_FILE).write_text(json.dumps(index, indent=1) + "\n", "utf-8")


def format_score(score: unseen_corpora.Score) -> str:
    interval = "too few speakers for an interval" if math.isnan(score.low) else f"{score.low:.3f} to {score.high:.3f}"
    return f"{score.value:.3f} ({interval})"


def build_model(benchmark: Benchmark, output_directory: Path, cache_directory: Path, fit_options: list[str]) -> None:
    manifests = {corpus: str(write_training_manifest(benchmark, corpus)) for corpus in TRAINING_CORPORA}
    run_directory, export_directory = benchmark.create_directory("run"), benchmark.create_directory("export")
    options = [*format_data_options(manifest=manifests, cache_dir=cache_directory), *fit_options]
    main(["fit", "--config", str(ROOT / "configs/pretrained.yaml"), "--out", str(run_directory), *options])
    affectnet.export(run_directory / "model.ckpt", export_directory, link_models=True)
    set_utterance_durations(export_directory)

    temperature = calibrate_export(export_directory, unseen_corpora.read_development_rows(benchmark), cache_directory)
    scores = unseen_corpora.tabulate_scores(benchmark, affectnet.Predictor(export_directory, cache_dir=cache_directory))
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    card = environment.from_string(CARD_TEMPLATE.read_text("utf-8")).render(
        scores=scores.map(format_score),
        temperature=temperature,
        training_rows={corpus: pd.read_csv(path) for corpus, path in manifests.items()},
    )
    (export_directory / MODEL_CARD_FILE).write_text(card, "utf-8")

    # The previous model is replaced only by a complete one.
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in export_directory.iterdir():
        (output_directory / path.name).write_bytes(path.read_bytes())
    print(f"Wrote the model to {output_directory}. Its scores are in {MODEL_CARD_FILE}.")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=Path, required=True, help="has a subdirectory for each corpus")
    parser.add_argument("--out", type=Path, default=PRETRAINED_DIRECTORY, help="gets the model, replacing any other")
    parser.add_argument(
        "--work_dir", type=Path, default=ROOT / "data/pretrained", help="gets the manifests and the run"
    )
    parser.add_argument("--cache_dir", type=Path, help="the feature cache; by default in --work_dir")
    parser.add_argument("--tiny", action="store_true", help="use a few clips of each corpus, to test the script")
    arguments, other_options = parser.parse_known_args()
    work_directory = arguments.work_dir.resolve()
    work_directory.mkdir(parents=True, exist_ok=True)
    build_model(
        Benchmark(arguments.corpora.resolve(), work_directory, arguments.tiny, {}),
        arguments.out,
        (arguments.cache_dir or work_directory / "cache").resolve(),
        other_options,
    )
