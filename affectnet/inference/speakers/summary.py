"""The speaking time and the mean predictions of each speaker."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from affectnet.errors import InputError, format_list
from affectnet.inference.speakers.spans import count_covering_spans


def summarize_speakers(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the speaking time of each speaker of each recording, and their share of each emotion.

    Rows are weighted by their durations. Overlapping windows divide the time that they share.

    Args:
        predictions: The result of ``Predictor.predict`` with ``speakers``, or a selection of its rows.

    Returns:
        A table with one row for each ``recording`` and ``speaker``, in the order of their first turns.
        ``speaking_seconds`` is the time that the speaker's rows cover, and ``scored_seconds`` the part of it that has
        a prediction. ``TARGET_share_CLASS`` is the fraction of the scored time for which a class is predicted, and
        ``TARGET_mean`` is the mean of a rating. Both are empty for a speaker without a prediction.

    Raises:
        InputError: If ``predictions`` has no speakers or times.

    Example:
        ```python
        summary = summarize_speakers(Predictor().predict("call.wav", speakers="channels"))
        ```
    """
    missing_columns = [name for name in ("id", "speaker", "start", "end", "error") if name not in predictions]
    if missing_columns:
        raise InputError(
            f"`predictions` lacks the columns {format_list(missing_columns)}. Pass the result of predict with "
            "`speakers`."
        )
    classes_by_target = _find_targets(predictions)
    columns = ["recording", "speaker", "speaking_seconds", "scored_seconds"]
    for target, classes in classes_by_target.items():
        columns += [f"{target}_share_{label}" for label in classes] or [f"{target}_mean"]

    rows = predictions[~_is_empty(predictions["speaker"]) & predictions["end"].notna()]
    rows = rows.reset_index(drop=True)
    # An array has no path. The rows of a manifest may have distinct ids for one recording.
    paths = rows.get("audio", rows["id"]).astype(object)
    records = []
    for key, speaker_rows in rows.groupby([paths.mask(_is_empty(paths), rows["id"]), "speaker"], sort=False):
        scored_rows = speaker_rows[_is_empty(speaker_rows["error"])]
        seconds = _compute_row_seconds(scored_rows)
        record = [*key, round(_compute_row_seconds(speaker_rows).sum(), 3), round(seconds.sum(), 3)]
        for target, classes in classes_by_target.items():
            values = scored_rows[target]
            indicators = [values.astype(str) == label for label in classes] or [values]
            record += [np.average(column, weights=seconds) if seconds.any() else np.nan for column in indicators]
        records.append(record)
    return pd.DataFrame(records, columns=columns)


def format_summary(summary: pd.DataFrame) -> Iterator[str]:
    """Yield a line for each row of ``summarize_speakers``. It omits the classes that were not predicted.

    >>> row = {"recording": "a.wav", "speaker": "Ann", "speaking_seconds": 62.04, "scored_seconds": 60}
    >>> shares = {"emotion_share_anger": 0.25, "emotion_share_fear": 0, "emotion_share_joy": 0.75}
    >>> print(*format_summary(pd.DataFrame([row | shares | {"valence_mean": 3.14159}])))
    a.wav, Ann: 62.0 s; emotion: joy 75%, anger 25%; valence: 3.14
    """
    for recording, speaker, speaking_seconds, _, *values in summary.itertuples(index=False):
        cells_by_target: dict[str, list[str]] = {name.partition("_share_")[0]: [] for name in summary.columns[4:]}
        for value, name in sorted(zip(values, summary.columns[4:], strict=True), key=lambda pair: -pair[0]):
            target, is_class, label = name.partition("_share_")
            if pd.notna(value) and (value or not is_class):
                cells_by_target[target].append(f"{label} {value:.0%}" if is_class else f"{value:.3g}")
        parts = [
            f"{target.removesuffix('_mean')}: {', '.join(cells)}" for target, cells in cells_by_target.items() if cells
        ]
        yield "; ".join([f"{recording}, {speaker}: {speaking_seconds:.1f} s", *parts])


def _is_empty(cells: pd.Series) -> np.ndarray:
    """Return the mask of the empty strings, which are NaN in a table that was read from CSV."""
    return (cells.astype("string").fillna("") == "").to_numpy(bool)


def _find_targets(predictions: pd.DataFrame) -> dict[str, list[str]]:
    """Return the classes of each target in ``predictions``. A rating has none."""
    names = list(map(str, predictions.columns))
    return {
        target: [name.removeprefix(f"{target}_prob_") for name in names if name.startswith(f"{target}_prob_")]
        for target in names
        if f"{target}_sd" in names
    }


def _compute_row_seconds(rows: pd.DataFrame) -> np.ndarray:
    """Return the duration of each row, in which a time that n rows cover counts 1/n.

    >>> _compute_row_seconds(pd.DataFrame({"start": [0, 2, 8], "end": [4, 6, 9]})).tolist()
    [3.0, 3.0, 1.0]
    """
    times = rows[["start", "end"]].fillna(0).to_numpy(float)
    bounds, counts = count_covering_spans(times)
    cumulative_seconds = np.r_[0, (np.diff(bounds) / np.maximum(counts[:-1], 1)).cumsum()]
    return np.diff(cumulative_seconds[bounds.searchsorted(times)])[:, 0]
