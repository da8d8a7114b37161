"""Time the way from EmoDB's recordings to cross-validated results, beside nkululeko with an SVM.

Both sides are whole processes with an empty cache, on the same model, layer and speaker folds. nkululeko needs its own
environment: pip install 'nkululeko==1.14.*' torch==2.8.0 torchaudio==2.8.0
"""

import re
import subprocess
import time
from configparser import ConfigParser
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.model_selection import GroupKFold

import affectnet
from affectnet.runtime.fast_matmul import has_fast_bfloat16
from benchmarks.support.corpora import read_corpus
from benchmarks.support.harness import (
    RAW_AUDIO,
    Benchmark,
    format_data_options,
    make_component,
    run_benchmark,
    time_command,
)

MODEL, FOLD_COUNT = "facebook/wav2vec2-base-960h", 5
MIN_WAV2VEC2_SPEEDUP = 3.0 if has_fast_bfloat16() else 2.0
# affectnet's features by name, nkululeko's FEATS section, and the target speed-up. Layer 6 of 12 is the same from
# either end.
CASES: dict[str, tuple[dict[str, dict[str, Any]], dict[str, str], float]] = {
    "egemaps": ({"egemaps": make_component("OpenSmile")}, {"type": "['os']"}, 1.0),
    "wav2vec2": (
        {
            "wav2vec2": make_component("SpeechEncoder", model=MODEL, layer=6),
            "wav2vec2_int8": make_component("SpeechEncoder", model=MODEL, layer=6, precision="int8"),
        },
        {"type": "['wav2vec2']", "wav2vec2.model": MODEL, "wav2vec2.layer": "6"},
        MIN_WAV2VEC2_SPEEDUP,
    ),
}


def time_nkululeko(python: str, rows: pd.DataFrame, features: dict[str, str], directory: Path) -> tuple[float, float]:
    """Return nkululeko's seconds and its mean UAR over the folds."""
    manifest_path, config_path = directory / "nkululeko.csv", directory / "nkululeko.ini"
    rows.assign(file=rows["audio"])[["file", "speaker", "emotion", "fold"]].to_csv(manifest_path, index=False)
    data = {"databases": "['emodb']", "emodb": manifest_path, "emodb.type": "csv", "target": "emotion"}
    config = ConfigParser()
    config.read_dict(
        {
            "EXP": {"root": directory, "name": "nkululeko"},
            "DATA": data | {"emodb.absolute_path": True, "emodb.split_strategy": "speaker_split"},
            "FEATS": features | {"scale": "standard"},
            "MODEL": {"type": "svm", "logo": FOLD_COUNT, "device": "cpu"},
        }
    )
    with config_path.open("w") as file:
        config.write(file)
    start = time.perf_counter()
    command = [python, "-m", "nkululeko.nkululeko", "--config", str(config_path)]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    seconds = time.perf_counter() - start
    if f"using existing folds for {FOLD_COUNT} groups" not in log:
        raise RuntimeError(f"nkululeko failed, or ignored the column 'fold':\n{log[-3000:]}")
    return seconds, float(re.findall(r"LOGO: \d+ folds: mean ([\d.]+)", log)[-1])


def time_affectnet(manifest_path: Path, feature: dict[str, Any], directory: Path) -> tuple[float, float]:
    """Return affectnet's seconds and its mean UAR over the folds."""
    options = format_data_options(
        manifest=manifest_path, targets=["emotion"], features={"voice": feature}, cache_dir=directory / "cache"
    )
    usage = time_command("fit", *options, *RAW_AUDIO, "--trainer.accelerator=cpu", f"--out={directory / 'run'}")
    results = affectnet.Run(directory / "run").results
    return usage.seconds, results.query("split == 'test' and metric == 'uar' and fold != 'all'")["value"].mean()


def measure_case(case_name: str, benchmark: Benchmark) -> None:
    features, nkululeko_features, min_speedup = CASES[case_name]
    directory = benchmark.create_directory(case_name)
    rows = read_corpus(benchmark, "emodb", int(benchmark.options["clips"] or 0))
    for fold, (_, test_indices) in enumerate(GroupKFold(FOLD_COUNT).split(rows, groups=rows["speaker"]), start=1):
        rows.loc[test_indices, "fold"] = str(fold)
    rows.to_csv(directory / "manifest.csv", index=False)
    peer_seconds = peer_uar = None
    if python := benchmark.options["nkululeko"]:
        peer_seconds, peer_uar = time_nkululeko(python, rows, nkululeko_features, directory)
    for name, feature in features.items():
        seconds, uar = time_affectnet(directory / "manifest.csv", feature, directory / name)
        if peer_seconds:
            benchmark.record_speedup(name, seconds, peer_seconds, min_speedup)
        benchmark.record(f"{name}: UAR", uar, peer_uar, seconds=seconds)


if __name__ == "__main__":
    parts = {name: partial(measure_case, name) for name in CASES}
    run_benchmark(
        "peer",
        __doc__,
        parts,
        nkululeko="its environment's Python; without it, only affectnet is timed",
        clips="use a sample of this many clips, in which start-up weighs more",
    )
