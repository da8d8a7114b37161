"""The benchmarks' corpora as manifests, and their usual features."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from affectnet.cli import main
from affectnet.features import SpeechEncoder, TextEncoder
from benchmarks.support.harness import Benchmark, make_component

FINNAFFECT_TEXT_FEATURES = ("lexicon", "lingnorm", "finnsentiment")
# The rows that a tiny run samples from a corpus of recordings, and from one without.
TINY_CLIP_COUNT, TINY_ROW_COUNT = 60, 300


def read_corpus(benchmark: Benchmark, name: str, max_rows: int | None = None) -> pd.DataFrame:
    """Return a corpus's manifest with absolute audio paths, or a random sample of ``max_rows`` of its rows."""
    path = benchmark.corpora_directory / name / "manifest.csv"
    if name in {"emodb", "meld"}:
        path = benchmark.work_directory / f"prepared_{name}.csv"
        main(["prepare", name, str(benchmark.corpora_directory / name), "--out", str(path), "--overwrite"])
    rows = pd.read_csv(path, dtype={"id": str, "speaker": str}, keep_default_na=False, na_values=[""])
    if "audio" in rows:
        rows["audio"] = [str((path.parent / audio_path).resolve()) for audio_path in rows["audio"]]
    if benchmark.is_tiny:
        max_rows = TINY_CLIP_COUNT if "audio" in rows else TINY_ROW_COUNT
    return rows.sample(min(max_rows or len(rows), len(rows)), random_state=0).sort_index().reset_index(drop=True)


def write_manifest(benchmark: Benchmark, name: str) -> Path:
    """Write ``read_corpus``'s rows to the work directory, for commands to read."""
    path = benchmark.work_directory / f"{name}.csv"
    read_corpus(benchmark, name).to_csv(path, index=False)
    return path


def create_speech_encoder(benchmark: Benchmark, size: str) -> SpeechEncoder:
    return SpeechEncoder(f"openai/whisper-{benchmark.select_size(size, 'tiny')}")


def create_text_encoder(benchmark: Benchmark) -> TextEncoder:
    return TextEncoder(benchmark.select_size("FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"))


def get_finnaffect_table_paths(benchmark: Benchmark) -> dict[str, Path]:
    """Return the authors' tables of text features, for the colloquial transcripts."""
    return {name: benchmark.corpora_directory / f"finnaffect/{name}_cf.parquet" for name in FINNAFFECT_TEXT_FEATURES}


def make_finnaffect_features(benchmark: Benchmark, **random_widths: int) -> dict[str, Any]:
    """Return the config of the text features and arousal, with a random table for each of ``random_widths``."""
    paths = get_finnaffect_table_paths(benchmark)
    ids, random = read_corpus(benchmark, "finnaffect")["id"], np.random.default_rng(0)
    for name, width in random_widths.items():
        paths[name] = benchmark.work_directory / f"random_{name}.parquet"
        values = random.standard_normal((len(ids), width), np.float32)
        pd.DataFrame(values, ids).add_prefix("x").to_parquet(paths[name])
    features = {name: make_component("FeatureTable", path=str(path)) for name, path in paths.items()}
    return features | {"arousal": make_component("Columns", names=["arousal"])}
