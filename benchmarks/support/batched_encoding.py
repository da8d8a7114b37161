"""The baseline of a tuned script: stock transformers on length-sorted bfloat16 batches from DataLoader workers.

A CPU without bfloat16 instructions computes in float32, which is faster there.
"""

import os
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.io import wavfile
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import AutoFeatureExtractor, AutoModel, AutoTokenizer

from affectnet.runtime.fast_matmul import has_fast_bfloat16
from benchmarks.support.random_inputs import SAMPLE_RATE

MAX_WORKERS = 8
# Texts are far shorter than clips, so they need larger batches to occupy a GPU.
TEXT_INFERENCE_BATCH_SIZE, AUDIO_INFERENCE_BATCH_SIZE = 256, 32

# A batch's row indices, and the keyword arguments of the encoder.
type EncoderBatch = tuple[Tensor, dict[str, Tensor]]


def supports_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or has_fast_bfloat16()


class BatchDataset(Dataset[EncoderBatch]):
    """Preprocessed batches of inputs of similar length.

    Args:
        inputs: Texts, or the paths of 16-bit WAV files, by row index.
        preprocessor: The model's tokenizer or feature extractor.
        reads_text: Whether ``inputs`` are texts.
        batch_size: The number of inputs in a batch.
    """

    def __init__(self, inputs: dict[int, str], preprocessor: Any, reads_text: bool, batch_size: int) -> None:
        lengths = {row: len(item) if reads_text else Path(item).stat().st_size for row, item in inputs.items()}
        self.batches = list(batched(sorted(inputs, key=lengths.__getitem__), batch_size))
        self.inputs, self.preprocessor, self.reads_text = inputs, preprocessor, reads_text

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> EncoderBatch:
        items = [self.inputs[row] for row in self.batches[index]]
        if self.reads_text:
            arguments = self.preprocessor(items, padding=True, truncation=True, return_tensors="pt")
        else:
            waveforms = [wavfile.read(path)[1] / np.float32(32768) for path in items]
            # transformers' Whisper encoder accepts only its 30 s window.
            padding = "max_length" if "input_features" in self.preprocessor.model_input_names else "longest"
            arguments = self.preprocessor(waveforms, sampling_rate=SAMPLE_RATE, padding=padding, return_tensors="pt")
        return torch.tensor(self.batches[index]), dict(arguments)


class BatchedEncoder:
    """A pretrained encoder on ``device``, with loaders for its inputs."""

    def __init__(self, model_directory: Path, device: torch.device) -> None:
        model: Any = AutoModel.from_pretrained(model_directory, use_kernels=False)
        self.device = device
        self.reads_text = model.main_input_name == "input_ids"
        self.preprocessor = (AutoTokenizer if self.reads_text else AutoFeatureExtractor).from_pretrained(
            model_directory
        )
        self.network: Any = (model.encoder if model.config.model_type == "whisper" else model).to(device).eval()

    def create_loader(self, inputs: dict[int, str], training_batch_size: int | None = None) -> DataLoader:
        """Return a loader of ``inputs``, which are keyed by row index. Training batches come in a random order."""
        inference_batch_size = TEXT_INFERENCE_BATCH_SIZE if self.reads_text else AUDIO_INFERENCE_BATCH_SIZE
        return DataLoader(
            BatchDataset(inputs, self.preprocessor, self.reads_text, training_batch_size or inference_batch_size),
            batch_size=None,
            shuffle=training_batch_size is not None,
            num_workers=min(MAX_WORKERS, len(os.sched_getaffinity(0))),
            multiprocessing_context="fork",  # Other start methods would import transformers in every worker.
            persistent_workers=True,
            pin_memory=self.device.type == "cuda",
        )

    def embed(self, arguments: dict[str, Tensor], all_layers: bool = False) -> Tensor:
        """Return the mean over time of the last layer or of ``all_layers``, [batch, layers, width]."""
        arguments = {name: tensor.to(self.device, non_blocking=True) for name, tensor in arguments.items()}
        with torch.autocast(self.device.type, torch.bfloat16, enabled=supports_bfloat16(self.device)):
            outputs = self.network(**arguments, output_hidden_states=all_layers)
        layers = outputs.hidden_states if all_layers else [outputs.last_hidden_state]
        if not self.reads_text:  # Sorted clips have little padding, and wav2vec2-base takes no mask.
            return torch.stack([layer.mean(1) for layer in layers], dim=1).float()
        weights = arguments["attention_mask"][..., None] / arguments["attention_mask"].sum(1)[:, None, None]
        return torch.stack([(layer * weights).sum(1) for layer in layers], dim=1)


@torch.inference_mode()
def extract_embeddings(model_directory: Path, inputs: Sequence[str], device: torch.device, output_path: Path) -> None:
    """Save the mean of every layer for each of ``inputs``."""
    encoder = BatchedEncoder(model_directory, device)
    if supports_bfloat16(device):
        encoder.network.to(torch.bfloat16)  # Otherwise autocast would convert the weights for every batch.
    rows, embeddings = [], []
    for batch_rows, arguments in encoder.create_loader(dict(enumerate(inputs))):
        rows.append(batch_rows)
        embeddings.append(encoder.embed(arguments, all_layers=True).to("cpu", non_blocking=True))
    if device.type == "cuda":
        torch.cuda.synchronize()
    np.save(output_path, torch.cat(embeddings)[torch.cat(rows).argsort()].numpy())


def train_classifier(
    model_directory: Path,
    inputs_by_split: dict[str, dict[int, str]],
    labels: Tensor,
    device: torch.device,
    epoch_count: int,
    batch_size: int,
) -> float:
    """Fine-tune every block under a linear head, validate each epoch, and return the best epoch's test accuracy.

    Args:
        model_directory: The pretrained encoder.
        inputs_by_split: The inputs of ``train``, ``dev`` and ``test``, by row index.
        labels: The class index of each row.
        device: The device to train on.
        epoch_count: The number of epochs.
        batch_size: The training batch size.
    """
    # The encoder stays in eval mode, so that it skips no block by LayerDrop, and spends no time on dropout.
    encoder = BatchedEncoder(model_directory, device)
    for name, parameter in encoder.network.named_parameters():
        parameter.requires_grad_(name.startswith(("layers.", "encoder.layer.", "encoder.layers.")))
    head = nn.Linear(encoder.network.config.hidden_size, int(labels.max()) + 1, device=device)
    parameters = [
        parameter for parameter in (*encoder.network.parameters(), *head.parameters()) if parameter.requires_grad
    ]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    loaders = {
        split: encoder.create_loader(inputs, batch_size if split == "train" else None)
        for split, inputs in inputs_by_split.items()
    }

    @torch.no_grad()
    def compute_accuracy(split: str) -> float:
        batches = [(rows, head(encoder.embed(arguments)[:, 0]).argmax(1)) for rows, arguments in loaders[split]]
        return float(torch.cat([classes.cpu() == labels[rows] for rows, classes in batches]).float().mean())

    best_accuracy, best_values = -1.0, []
    for _ in range(epoch_count):
        for rows, arguments in loaders["train"]:
            targets = labels[rows].to(device, non_blocking=True)
            nn.functional.cross_entropy(head(encoder.embed(arguments)[:, 0]), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        if (accuracy := compute_accuracy("dev")) > best_accuracy:
            best_accuracy, best_values = accuracy, [parameter.detach().clone() for parameter in parameters]
    for parameter, value in zip(parameters, best_values, strict=True):
        parameter.data = value
    return compute_accuracy("test")
