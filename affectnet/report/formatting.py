"""Formatting of scores, intervals and feature contributions, shared by the HTML report and the terminal."""

import pandas as pd

from affectnet.evaluation.contributions import ALONE, CONTRIBUTION_KINDS, SHAPLEY, UNIQUE
from affectnet.runs.study import BASE_VARIANT

CONTRIBUTION_TITLES = {ALONE: "alone", UNIQUE: "unique", SHAPLEY: "Shapley"}
CONTRIBUTION_DEFINITIONS = {
    ALONE: "Alone: the gain of the feature by itself over chance level.",
    UNIQUE: "Unique: what it adds on top of all other features.",
    SHAPLEY: "Shapley: its share of the full model's gain over chance level, with overlaps split evenly.",
}
TRANSCRIBED_MARK = "†"
POOLED_TEST_TITLE = "pooled test"
POOLED_TEST_DEFINITION = "Pooled test: the out-of-fold score, or the ensemble's on a fixed test set."


def format_cell(value: object) -> str:
    """Format a float with three decimals and a typographic minus, a missing value as "", and others with ``str``."""
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:z.3f}".replace("-", "−")
    return str(value)


def format_with_interval(value: float, low: float, high: float, signed: bool = False) -> str:
    """Format a score followed by its confidence interval, unless ``low`` is NaN.

    >>> format_with_interval(0.25, 0.1, 0.4, signed=True)
    '+0.250 (95% CI 0.100 to 0.400)'
    """
    score = f"{value:+z.3f}".replace("-", "−") if signed else format_cell(value)
    if pd.isna(low):
        return score
    return f"{score} (95% CI {format_cell(low)} to {format_cell(high)})"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format a count with its noun.

    >>> format_count(1, "fold"), format_count(2, "copy", "copies")
    ('1 fold', '2 copies')
    """
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count} {noun}"


def format_variant_suffix(variant: str) -> str:
    """Return the suffix that distinguishes the titles of a study variant. The base variant has none."""
    return "" if variant == BASE_VARIANT else f" ({variant})"


def rank_features(contributions: pd.DataFrame) -> pd.DataFrame:
    """Sort the contributions of one variant by kind, and within each kind by the value of the last kind present."""
    kind_indices = contributions["kind"].map(CONTRIBUTION_KINDS.index)
    by_value = contributions.assign(kind=kind_indices).sort_values(["kind", "value"], ascending=False)
    feature_ranks = {feature: rank for rank, feature in enumerate(by_value["feature"].unique())}
    sort_keys = pd.DataFrame({"kind": kind_indices, "rank": contributions["feature"].map(feature_ranks)})
    return contributions.loc[sort_keys.sort_values(["kind", "rank"]).index]


def split_by_variant(contributions: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Return the name and the ranked contributions of each variant."""
    if contributions.empty:
        return []
    return [(str(variant), rank_features(rows)) for variant, rows in contributions.groupby("variant", sort=False)]


def label_features(contributions: pd.DataFrame) -> pd.Series:
    """Return the display labels by feature name. A transcribed feature is marked with ``TRANSCRIBED_MARK``."""
    transcribed = contributions.groupby("feature", sort=False)["transcribed"].any()
    labels = {
        name: f"{name} {TRANSCRIBED_MARK}" if is_transcribed else name for name, is_transcribed in transcribed.items()
    }
    return pd.Series(labels)


def get_contribution_legend(contributions: pd.DataFrame) -> list[str]:
    """Return the definition of each kind and mark that occurs in ``contributions``."""
    legend = [CONTRIBUTION_DEFINITIONS[kind] for kind in contributions["kind"].unique()]
    if contributions["transcribed"].any():
        legend.append(f"{TRANSCRIBED_MARK} Its text was transcribed from the audio, so it also carries acoustic cues.")
    return legend
