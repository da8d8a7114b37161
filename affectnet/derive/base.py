"""The base classes of preprocessing steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, override

import numpy as np

from affectnet.errors import InputError
from affectnet.io.config.configurable import Configurable
from affectnet.io.operation import ColumnKind, Failure, Operation

# Called with results, keyed by the index of their input.
ResultCallback = Callable[[Mapping[int, Any]], None]


class Step(Configurable):
    """An entry of ``data.derive``, which produces a column: a ``Transform``, or ``Conllu``.

    Attributes:
        writes: The kind of the output column.
    """

    writes: ClassVar[ColumnKind]


class Transform(Step, Operation, ABC):
    """A preprocessing step that computes a column from another, and whose results are cached by content.

    A subclass sets ``reads`` and ``writes``, stores the name of its input column as ``input``, and implements
    ``derive``. Audio is a 16 kHz mono float32 waveform, whose length must not change. A parse is CoNLL-U text.
    """

    @property
    def passes_through_failures(self) -> bool:
        """Whether a row that fails keeps its input value, instead of raising an error."""
        return False

    @abstractmethod
    def derive(self, inputs: Sequence[Any]) -> Sequence[np.ndarray | str | Failure]:
        """Return one result for each of ``inputs``, in the same order."""

    def derive_with_callback(self, inputs: Sequence[Any], on_results: ResultCallback) -> None:
        """Pass the results of ``derive`` to ``on_results``, which caches them and is thread-safe.

        A slow or billed step overrides this to report each result as it completes, so that an interruption loses none.
        """
        on_results(dict(enumerate(self.derive(inputs))))

    def validate_cached_result(self, source: Any, cached: str) -> str | None:
        """Return the value to use for the ``cached`` text or parse of ``source``, or None to compute it again."""
        return cached


class Denoiser(Transform):
    """A speech enhancement step with a wet/dry mix. Silent clips are passed through."""

    reads = ("audio",)
    writes = "audio"

    def __init__(self, wet: float, input: str) -> None:
        if not 0 <= wet <= 1:
            raise InputError(
                f"{type(self).__name__}'s wet must be between 0 (unchanged) and 1 (fully denoised), got {wet!r}."
            )
        self.wet = wet
        self.input = input

    @abstractmethod
    def denoise(self, waveform: np.ndarray) -> np.ndarray:
        """Return the enhanced waveform [samples], with the length of ``waveform``."""

    @override
    def derive(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            self.wet * self.denoise(waveform) + (1 - self.wet) * waveform if waveform.any() else waveform
            for waveform in inputs
        ]


class Parser(Transform):
    """A dependency parser that treats each utterance as one sentence. An empty text has an empty parse."""

    reads = ("text",)
    writes = "parse"

    @abstractmethod
    def parse(self, sentences: list[str]) -> list[str]:
        """Return the CoNLL-U text of each of ``sentences``, which are non-empty and have normalized whitespace."""

    @override
    def derive(self, inputs: Sequence[str]) -> list[str]:
        sentences = [" ".join(text.split()) for text in inputs]
        parses = iter(self.parse([sentence for sentence in sentences if sentence]))
        return [next(parses) if sentence else "" for sentence in sentences]
