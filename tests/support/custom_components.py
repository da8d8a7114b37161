"""Custom extractors, steps and callbacks that tests name in configs by their import path."""

import os
import re
import signal
import time
from pathlib import Path

import numpy as np
from lightning.pytorch import Callback

from affectnet.derive import Transform
from affectnet.features import AudioExtractor

TRAINING_LOG = Path("trained.txt")


class Loudness(AudioExtractor):
    """An extractor that logs each clip's length, and kills its process after $DIE_AFTER clips."""

    def __init__(self, scale: float = 1.0, input: str = "audio"):
        self.scale = scale
        self.input = input
        self.clip_count = 0

    def extract(self, inputs):
        if self.clip_count >= int(os.environ.get("DIE_AFTER", 10**9)):
            os.kill(os.getpid(), signal.SIGKILL)
        self.clip_count += len(inputs)
        _log_lengths(os.environ.get("LOCAL_RANK", 0), inputs)
        return [self.scale * np.array([clip.std(), np.abs(np.diff(clip)).mean(), clip.size]) for clip in inputs]


class HalveAmplitude(Transform):
    """An audio step that logs each clip's length under the name "derived"."""

    reads = ("audio",)
    writes = "audio"

    def __init__(self, input: str = "audio"):
        self.input = input

    def derive(self, inputs):
        _log_lengths("derived", inputs)
        return [clip / 2 for clip in inputs]


class FakeTranscriber(Transform):
    """A step that transcribes a loud clip as "good day", and a quiet clip as "bad day"."""

    reads = ("audio",)
    writes = "text"

    def __init__(self, input: str = "audio"):
        self.input = input

    def derive(self, inputs):
        return ["good day" if clip.max() > 0.3 else "bad day" for clip in inputs]


def _log_lengths(log_name, clips):
    with Path(f"extracted-{log_name}.txt").open("a") as file:
        file.writelines(f"{clip.size}\n" for clip in clips)


def pop_extracted_lengths(log_name=0):
    """Return and clear the clip lengths in a log. ``log_name`` is a rank of Loudness, or "derived"."""
    log_path = Path(f"extracted-{log_name}.txt")
    lengths = list(map(int, log_path.read_text().split())) if log_path.exists() else []
    log_path.unlink(missing_ok=True)
    return lengths


class KillProcess(Callback):
    """A callback that kills the process during ``epoch`` of its fit number ``fit``."""

    fit_count = 0

    def __init__(self, epoch: int, fit: int = 1):
        self.epoch = epoch
        self.fit = fit

    def on_train_start(self, *_):
        KillProcess.fit_count += 1

    def on_train_batch_end(self, trainer, *_):
        if (KillProcess.fit_count, trainer.current_epoch) == (self.fit, self.epoch):
            os.kill(os.getpid(), signal.SIGKILL)


class TrainingRecorder(Callback):
    """A callback that logs the start of each fit, and optionally raises OSError at the start of ``fail_at_epoch``."""

    def __init__(self, fail_at_epoch: int = -1):
        self.fail_at_epoch = fail_at_epoch

    def on_train_start(self, trainer, module):
        with TRAINING_LOG.open("a") as file:
            member_count = module.networks[0].member_count
            file.write(f"{os.environ.get('LOCAL_RANK', 0)} {member_count} {trainer.current_epoch}\n")

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.fail_at_epoch:
            raise OSError("Simulated power failure.")


def _wait_for_rank_one():
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline and not re.search("^1 ", TRAINING_LOG.read_text(), re.MULTILINE):
        time.sleep(0.1)


class WaitForOtherRank(TrainingRecorder):
    """A TrainingRecorder that blocks at the end of a fit until rank 1 has started a fit."""

    def on_train_end(self, *_):
        _wait_for_rank_one()


def pop_training_records():
    """Return and clear the (rank, member count, first epoch) of a TrainingRecorder, or a MemberRecorder's."""
    lines = TRAINING_LOG.read_text().splitlines()
    TRAINING_LOG.unlink()
    return [tuple(map(int, line.split())) for line in lines]


class MemberRecorder(Callback):
    """A callback that logs the rank, the fold and the epoch at the start of each epoch of an EndToEndModel."""

    def on_train_epoch_start(self, trainer, module):
        with TRAINING_LOG.open("a") as file:
            file.write(f"{os.environ.get('LOCAL_RANK', 0)} {module.network.fold_seed.fold} {trainer.current_epoch}\n")


class WaitForOtherMember(MemberRecorder):
    """A MemberRecorder that blocks at the end of a fit until rank 1 has started a fit."""

    def on_train_end(self, *_):
        _wait_for_rank_one()


class CheckpointEveryEpoch(Callback):
    """A callback that lifts the limit on the share of time that the process spends on saving model.ckpt."""

    def on_train_epoch_start(self, trainer, module):
        for callback in trainer.callbacks:
            if hasattr(callback, "_next_save_time"):
                callback._next_save_time = 0


class SendSignal(Callback):
    """A callback that sends the signal ``name`` to rank 0 in ``epoch`` of each fit or, for -1, after testing."""

    def __init__(self, name: str, epoch: int):
        self.name = name
        self.epoch = epoch

    def on_before_backward(self, trainer, *_):
        if trainer.current_epoch == self.epoch and trainer.is_global_zero:
            if trainer.world_size > 1:
                time.sleep(0.5)  # Let the other ranks block in the gradient all-reduce.
            os.kill(os.getpid(), getattr(signal, self.name))

    def on_test_end(self, *_):
        if self.epoch == -1:
            os.kill(os.getpid(), getattr(signal, self.name))


class DeviceError(Callback):
    """A callback that indexes out of bounds on node 0, which corrupts the CUDA context on a GPU."""

    def on_before_backward(self, trainer, module, loss):
        if os.environ["NODE_RANK"] == "0":
            Path("device-error").touch()
            loss.new_zeros(1)[loss.new_ones(1).long()].item()
