"""The ``study`` section of a config: the feature combinations, variants and settings that a study compares."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations
from typing import Any, Literal, Self

import numpy as np

from affectnet.errors import InputError, suggest_choice
from affectnet.io.config.arguments import coerce_argument
from affectnet.io.config.class_paths import serialize

MAX_SUBSETS = 1023
BASE_VARIANT = "base"

Subset = tuple[str, ...]


@dataclass(frozen=True)
class Study:
    """The design of a feature ablation, a hyperparameter sweep or a cross-corpus evaluation.

    Args:
        subsets: The feature combinations that ablate trains: all, singles, leave_one_out (which includes the full
            set), or a list of at most 1023. Each is a list of features or groups, or their names joined by +. For
            transfer and explain, all means each single feature, and the full set is always added.
        groups: Named feature combinations, such as {text: [words, lexicon]}. Each is trained, and reported under its
            name.
        variants: Paired conditions, such as {denoised: {voice: voice_denoised}}. Each maps features to replacements,
            which must also be in data.features. layers probes the replacements too, and fit and sweep omit them.
        across: The manifest column whose values transfer trains and tests on, such as language for a cross-lingual
            evaluation.
        vary: The search space of sweep: config keys with their values, such as {model.dropout: [0.2, 0.5]}.
        samples: The number of combinations that sweep draws for a random search. By default it runs a grid search.
    """

    subsets: Literal["all", "singles", "leave_one_out"] | list[str | list[str]] = "all"
    groups: dict[str, list[str]] = field(default_factory=dict)
    variants: dict[str, dict[str, str]] = field(default_factory=dict)
    across: str = "corpus"
    vary: dict[str, Any] = field(default_factory=dict)
    samples: int | None = None

    def __post_init__(self) -> None:
        coerce_argument(Study, "subsets", self.subsets, "study.")
        if not isinstance(self.vary, dict):
            raise InputError(
                f"study.vary must map keys to values, as in {{model.dropout: [0.2, 0.5]}}, got {self.vary!r}."
            )
        samples = coerce_argument(Study, "samples", self.samples, "study.")
        if samples is not None and samples < 1:
            raise InputError(f"study.samples must be at least 1, or null for all combinations, got {samples}.")
        object.__setattr__(self, "vary", dict(_flatten_search_space(self.vary)))
        object.__setattr__(self, "samples", samples)

    def default_to_singles(self) -> Self:
        """Return a study in which ``subsets: all``, the default, is replaced by ``singles``."""
        return replace(self, subsets="singles") if self.subsets == "all" else self

    def select_base_features(self, features: Iterable[str]) -> Subset:
        """Return those of ``features`` that are not a replacement in any variant."""
        replacements = {name for variant in self.variants.values() for name in variant.values()}
        return tuple(name for name in features if name not in replacements)

    def get_variant_replacements(self) -> dict[str, dict[str, str]]:
        """Return the replacements by variant name, starting with the base variant, which has none."""
        return {BASE_VARIANT: {}} | self.variants

    def find_variants(self, subset: Subset) -> list[str]:
        """Return the variants that turn some base subset into ``subset``. A base subset has only the base variant."""
        if self.select_base_features(subset) == subset:
            return [BASE_VARIANT]
        return [name for name, replacements in self.variants.items() if self.find_base_subset(subset, replacements)]

    def find_base_subset(self, subset: Subset, replacements: Mapping[str, str]) -> Subset:
        """Return the base subset that ``replacements`` turns into ``subset``, or ``()`` if there is none."""
        candidate = replace_features(subset, {new: old for old, new in replacements.items()})
        is_base_subset = self.select_base_features(candidate) == candidate
        return candidate if is_base_subset and replace_features(candidate, replacements) == subset else ()

    def validate_feature_names(self, features: Sequence[str]) -> None:
        """Raise ``InputError`` if the study refers to a name outside ``features``, or defines an invalid name."""
        base_features = self.select_base_features(features)
        for replacements in self.variants.values():
            _require_known_names("study.variants", replacements.values(), features)
            _require_known_names("study.variants", replacements.keys(), base_features)
        _require_known_names("study.groups", chain(*self.groups.values()), base_features)
        if not isinstance(self.subsets, str):
            names = chain.from_iterable(map(_parse_subset, self.subsets))
            _require_known_names("study.subsets", names, [*base_features, *self.groups])
        for key, defined_names in (("study.groups", self.groups), ("study.variants", self.variants)):
            for name in defined_names:
                if name == BASE_VARIANT or name in features or not re.fullmatch(r"\w[\w-]*", name):
                    raise InputError(
                        f"{key} has the invalid name {name!r}. Use letters, digits and _, and neither the name of a "
                        f"feature nor {BASE_VARIANT!r}."
                    )

    def list_subsets(self, features: Subset) -> list[Subset]:
        """Return the distinct subsets and groups of the base variant, each in the order of ``features``.

        Raises:
            InputError: If there are more than ``MAX_SUBSETS``.
        """
        feature_count = len(features)
        subset_count = 2**feature_count - 1 if self.subsets == "all" else len(self.subsets)
        if subset_count > MAX_SUBSETS:
            raise InputError(
                f"study.subsets has {subset_count} subsets, and the limit is {MAX_SUBSETS}. Use fewer features, or set "
                "it to singles, leave_one_out or a list of subsets."
            )
        subsets: list[Sequence[str]]
        if isinstance(self.subsets, str):
            sizes = {
                "all": range(1, feature_count + 1),
                "singles": [1],
                "leave_one_out": [max(feature_count - 1, 0), feature_count],
            }
            subsets = [subset for size in sizes[self.subsets] for subset in combinations(features, size)]
        else:
            subsets = [self._expand_groups(_parse_subset(subset)) for subset in self.subsets]
        subsets += self.groups.values()
        ordered_subsets = (tuple(name for name in features if name in subset) for subset in subsets)
        return [subset for subset in dict.fromkeys(ordered_subsets) if subset]

    def _expand_groups(self, names: Iterable[str]) -> list[str]:
        return [feature for name in names for feature in self.groups.get(name, [name])]


def replace_features(subset: Iterable[str], replacements: Mapping[str, str]) -> Subset:
    """Return ``subset`` with each key of ``replacements`` replaced by its value."""
    return tuple(replacements.get(name, name) for name in subset)


def _flatten_search_space(vary: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield each dotted key with its serialized values. ``vary`` may nest its keys, as a config does."""
    for name, values in vary.items():
        key = f"{prefix}{name}"
        if isinstance(values, dict):
            yield from _flatten_search_space(values, f"{key}.")
        elif isinstance(values, list | tuple | range | np.ndarray) and len(values):
            yield key, serialize(values.tolist() if isinstance(values, np.ndarray) else list(values))
        else:
            raise InputError(f"study.vary must give {key} a non-empty list, such as [0.2, 0.5], got {values!r}.")


def _parse_subset(subset: str | list[str]) -> list[str]:
    return [name.strip() for name in subset.split("+")] if isinstance(subset, str) else subset


def _require_known_names(key: str, names: Iterable[str], known_names: Sequence[str]) -> None:
    for name in names:
        if name not in known_names:
            raise InputError(
                f"{key} names {name!r}, which is not a usable feature ({suggest_choice(name, known_names)})."
            )
