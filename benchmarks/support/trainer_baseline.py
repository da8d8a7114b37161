"""Fine-tuning with transformers' ``Trainer``, as an experienced user would configure it.

The inputs are preprocessed once. Training batches are grouped by length, evaluation batches are sorted, and both are
padded dynamically. The optimizer is fused AdamW, in bfloat16 on a GPU. Only the top blocks and the head are trained.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from scipy.io import wavfile
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.support.random_inputs import SAMPLE_RATE

WHISPER_SAMPLES_PER_FRAME = 320
INT16_SCALE = 2**15


@dataclass(frozen=True)
class TrainerTimings:
    """The seconds to load and save the model once, and to preprocess, train on and evaluate one row."""

    setup: float
    preprocessing: float
    training: float
    evaluation: float

    def compute_epoch(self, splits: pd.Series) -> float:
        """Return the seconds of one epoch and its validation, on rows with ``splits``."""
        return self.training * sum(splits == "train") + self.evaluation * sum(splits == "val")

    def compute_total(self, splits: pd.Series, epoch_count: int) -> float:
        """Return the seconds of a whole fit, which ends with a test."""
        test_seconds = self.evaluation * sum(splits == "test")
        return self.setup + self.preprocessing * len(splits) + epoch_count * self.compute_epoch(splits) + test_seconds


class TextTask:
    """BERT with a classification head."""

    def __init__(self, model_directory: Path, class_count: int) -> None:
        model_class = transformers.AutoModelForSequenceClassification
        self.model = model_class.from_pretrained(model_directory, num_labels=class_count)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
        self.collate = transformers.DataCollatorWithPadding(self.tokenizer)
        self.blocks = self.model.bert.encoder.layer
        self.head = [self.model.bert.pooler, self.model.classifier]

    def preprocess(self, texts: list[str]) -> list[dict[str, Any]]:
        return [{"input_ids": token_ids} for token_ids in self.tokenizer(texts, truncation=True).input_ids]


class WhisperTask:
    """Whisper's encoder with a classification head.

    Args:
        model_directory: The pretrained model.
        class_count: The number of classes.
        is_patched: Pad only to a batch's longest clip. The unmodified model requires 30 s.
    """

    def __init__(self, model_directory: Path, class_count: int, is_patched: bool = False) -> None:
        model_class = transformers.WhisperForAudioClassification
        self.model = model_class.from_pretrained(model_directory, num_labels=class_count)
        self.preprocessor = transformers.AutoFeatureExtractor.from_pretrained(model_directory)
        self.blocks = self.model.encoder.layers
        self.head = [self.model.projector, self.model.classifier]
        self.is_patched = is_patched
        if is_patched:
            self.model.encoder.register_forward_pre_hook(_resize_whisper_window)

    def preprocess(self, paths: list[str]) -> list[dict[str, Any]]:
        examples = []
        for path in paths:
            waveform = wavfile.read(path)[1].astype("float32") / INT16_SCALE
            sample_count = math.ceil(waveform.size / WHISPER_SAMPLES_PER_FRAME) * WHISPER_SAMPLES_PER_FRAME
            max_length = sample_count if self.is_patched else None
            output = self.preprocessor(waveform, sampling_rate=SAMPLE_RATE, max_length=max_length, return_tensors="pt")
            # The Trainer groups by the length of input_ids.
            examples.append({"input_ids": output.input_features[0].T})
        return examples

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Tensor]:
        mels = pad_sequence([example["input_ids"] for example in examples], batch_first=True).mT
        return {"input_features": mels, "labels": torch.tensor([example["labels"] for example in examples])}


def _resize_whisper_window(encoder: Any, arguments: tuple[Tensor, ...]) -> None:
    encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = arguments[0].shape[-1] // 2


class _EpochTimer(transformers.TrainerCallback):
    """Measures the ``seconds`` of the epochs, without the Trainer's start-up, which must not be scaled."""

    seconds = 0.0

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.seconds -= time.perf_counter()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter()


def time_trainer(
    create_task: Callable[[], TextTask | WhisperTask],
    rows: pd.DataFrame,
    block_count: int,
    batch_size: int,
    output_directory: Path,
) -> TrainerTimings:
    """Time one epoch of training and one validation.

    Args:
        create_task: Loads the model.
        rows: The columns ``input``, ``label`` and ``split``.
        block_count: The number of top blocks to train.
        batch_size: The number of rows in a batch.
        output_directory: The directory of the trained model.
    """
    transformers.logging.set_verbosity_error()  # It would report the new head.
    start_time = time.perf_counter()
    task = create_task()
    task.model.requires_grad_(False)
    nn.ModuleList([*task.blocks[-block_count:], *task.head]).requires_grad_()
    arguments = transformers.TrainingArguments(
        str(output_directory),
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        bf16=torch.cuda.is_available(),
        dataloader_pin_memory=torch.cuda.is_available(),
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    loading_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    pairs = zip(task.preprocess(rows["input"].tolist()), rows["label"].tolist(), strict=True)
    examples = pd.Series([example | {"labels": label} for example, label in pairs], rows["split"])
    preprocessing_seconds = time.perf_counter() - start_time

    training_examples = examples[["train"]].tolist()
    validation_examples = sorted(examples[["val"]], key=lambda example: len(example["input_ids"]))
    trainer = transformers.Trainer(task.model, arguments, data_collator=task.collate, train_dataset=training_examples)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(timer := _EpochTimer())
    loading_seconds += _time_call(trainer.train) - timer.seconds
    arguments.train_sampling_strategy = "sequential"  # Otherwise the sorted validation rows would be grouped again.
    evaluation_seconds = _time_call(lambda: trainer.evaluate(validation_examples))  # type: ignore[arg-type]
    return TrainerTimings(
        loading_seconds + _time_call(trainer.save_model),
        preprocessing_seconds / len(rows),
        timer.seconds / len(training_examples),
        evaluation_seconds / len(validation_examples),
    )


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
