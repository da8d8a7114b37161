"""Class posteriors of a fine-tuned text classifier."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch

from affectnet.errors import InputError
from affectnet.features.base import TextExtractor
from affectnet.features.tokenization import TruncatingTokenizer
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.pretrained import Pretrained, load_frozen_model
from affectnet.runtime.inference import InferenceRuntime, Precision


class TextClassifier(Pretrained, TextExtractor, stored_name="TextClassifier"):
    """Class posteriors of a pretrained sentiment or emotion classifier, with one column for each label.

    Args:
        model: A model name on the Hugging Face hub, or a local directory.
        input: The text column.
        labels: The names of the model's outputs in order, to replace generic names such as LABEL_0.
        max_tokens: Truncate texts to this many tokens, or to the model's maximum length if that is lower.
        precision: full, half, or auto, which is half for models of at least 50 million parameters on a GPU or on a CPU
            with fast bfloat16.
        revision: A branch, tag or commit of the model.
    """

    @coerce_arguments
    def __init__(
        self,
        model: str,
        input: str = "text",
        labels: list[str] | None = None,
        max_tokens: int = 512,
        precision: Precision = "auto",
        revision: str | None = None,
    ) -> None:
        self.model = model
        self.input = input
        self.labels = labels
        self.max_tokens = max_tokens
        self.precision = precision
        self.revision = self.commit = revision

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"labels": self.labels, "max_tokens": self.max_tokens, "precision": self.precision}

    @override
    def load(self, device: torch.device) -> None:
        from transformers import AutoModelForSequenceClassification

        network = load_frozen_model(AutoModelForSequenceClassification, self.model, self.commit)
        self._tokenizer = TruncatingTokenizer(self.model, self.commit, network, self.max_tokens)
        self.runtime = InferenceRuntime.for_network(network, device, self.effective_precision)
        self._network = self.runtime.prepare_network(network)
        labels, output_count = self.column_names(), network.config.num_labels
        if len(labels) != output_count or len(set(labels)) != output_count:
            raise InputError(
                f"TextClassifier.labels must have a distinct name for each of the {output_count} outputs of "
                f"{self.model}, got {labels!r}."
            )

    @override
    def unload(self) -> None:
        del self._network
        self._tokenizer.log_truncations()

    @override
    def column_names(self) -> list[str]:
        return self.labels or [str(label) for _, label in sorted(self._network.config.id2label.items())]

    @override
    def extract(self, inputs: Sequence[str]) -> list[np.ndarray]:
        sequences = self._tokenizer.encode(inputs)
        return self.runtime.map_batches(sequences, list(map(len, sequences)), self._classify_batch)

    def _classify_batch(self, sequences: list[list[int]]) -> list[np.ndarray]:
        logits = self._network(**self._tokenizer.pad_batch(sequences, self.runtime.device)).logits.float().cpu()
        problem_type = self._network.config.problem_type
        if problem_type == "regression":
            return list(logits.numpy())
        is_multi_label = problem_type == "multi_label_classification" or logits.shape[1] == 1
        return list((logits.sigmoid() if is_multi_label else logits.softmax(1)).numpy())
