"""Measure near-duplicate detection on real corpora: the pairs it finds, its recall on altered copies, and its cost."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from scipy import signal

from affectnet.io.audio.decoding import SAMPLE_RATE, decode_audio
from affectnet.io.audio.fingerprint_index import FingerprintIndex
from affectnet.io.audio.fingerprints import compute_fingerprint
from benchmarks.support.corpora import read_corpus
from benchmarks.support.harness import Benchmark, run_benchmark

CORPORA = ("emodb", "nemo", "ased", "urdu", "emovo", "banglaser", "cremad")
COPIES_PER_CORPUS = 20
# Two takes of one sentence by one speaker correlate far less than this.
MIN_CORRELATION = 0.4
MIN_RECALL = 0.9
TELEPHONE_FILTER = signal.butter(4, [300, 3400], "bandpass", fs=SAMPLE_RATE, output="sos")


def transcode(waveform: np.ndarray, extension: str, codec: str, rate: int, bit_rate: int) -> np.ndarray:
    """Encode a 16 kHz waveform at ``rate``, and decode it again."""
    with TemporaryDirectory() as directory:
        path = Path(directory, f"copy.{extension}")
        with av.open(str(path), "w") as container:
            stream = container.add_stream(codec, rate, {"b": str(bit_rate)}, layout="mono")
            assert isinstance(stream, av.AudioStream)
            frame = av.AudioFrame.from_ndarray(waveform[None].astype(np.float32), format="fltp", layout="mono")
            frame.sample_rate = SAMPLE_RATE
            container.mux([*stream.encode(frame), *stream.encode(None)])
        return decode_audio(path)


TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "half gain, inverted and padded": lambda clip: np.pad(-clip / 2, (4321, 3000)),
    "a seventh trimmed from each end": lambda clip: clip[len(clip) // 7 : -len(clip) // 7] / 2,
    "8 bits": lambda clip: np.round(clip / np.abs(clip).max() * 64) / 128,
    "telephone": lambda clip: transcode(signal.sosfilt(TELEPHONE_FILTER, clip), "wav", "pcm_mulaw", 8000, 64_000),
    "MP3 at 32 kbit/s and 22 kHz": lambda clip: transcode(clip, "mp3", "libmp3lame", 22_050, 32_000),
    "AAC at 24 kbit/s": lambda clip: transcode(clip, "aac", "aac", SAMPLE_RATE, 24_000),
    "Opus at 24 kbit/s": lambda clip: transcode(clip, "ogg", "libopus", SAMPLE_RATE, 24_000),
    "Opus at 12 kbit/s": lambda clip: transcode(clip, "ogg", "libopus", SAMPLE_RATE, 12_000),
}


def compute_correlation(first_path: Path, second_path: Path) -> float:
    """Return the peak of the normalized cross-correlation of two files, as a reference that uses no fingerprint."""
    first, second = decode_audio(first_path), decode_audio(second_path)
    return float(np.abs(signal.correlate(first, second)).max() / np.linalg.norm(first) / np.linalg.norm(second))


def measure_duplicates(benchmark: Benchmark) -> None:
    random, paths, sampled_indices = np.random.default_rng(0), list[Path](), list[int]()
    for name in benchmark.select_size(CORPORA, CORPORA[:1]):
        corpus_paths = list(map(Path, read_corpus(benchmark, name)["audio"]))
        sampled_indices += list(len(paths) + random.choice(len(corpus_paths), COPIES_PER_CORPUS, replace=False))
        paths += corpus_paths

    fingerprints, fingerprint_seconds = [], 0.0
    for waveform in map(decode_audio, paths):
        start = time.process_time()
        fingerprints.append(compute_fingerprint(waveform))
        fingerprint_seconds += time.process_time() - start
    start = time.process_time()
    index = FingerprintIndex(fingerprints)
    pairs = {(min(pair), max(pair)) for pair in index.find_matches(fingerprints)}
    benchmark.record("Matching: CPU seconds", time.process_time() - start, clip_count=len(paths))
    benchmark.record("Fingerprinting: CPU seconds", fingerprint_seconds)
    correlations = [compute_correlation(paths[first], paths[second]) for first, second in pairs]
    benchmark.record("Lowest correlation of a pair", min(correlations, default=1), MIN_CORRELATION, pairs=len(pairs))

    originals = [decode_audio(paths[clip_index]) for clip_index in sampled_indices]
    for name, transform in TRANSFORMS.items():
        copies = [compute_fingerprint(transform(waveform)) for waveform in originals]
        matches = set(index.find_matches(copies))
        matches |= {(copy, original) for original, copy in FingerprintIndex(copies).find_matches(fingerprints)}
        recall = len(matches & set(enumerate(sampled_indices))) / len(copies)
        benchmark.record(f"{name}: recall", recall, MIN_RECALL, copy_count=len(copies))


if __name__ == "__main__":
    run_benchmark("duplicates", __doc__, {"duplicates": measure_duplicates})
