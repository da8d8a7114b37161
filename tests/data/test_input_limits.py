"""Edge-case input gives finite predictions, and input beyond a limit is rejected within bounded time and memory."""

from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from forked_commands import run_forked_command
from helpers import make_component, make_tone

from affectnet.errors import InputError
from affectnet.runtime.inference import InferenceRuntime


def add_long_recording(project, hours):
    project.add_audio()
    project.data["features"]["loud"] = make_component("custom_components.Loudness")
    # At 100 Hz the file is small, but it still decodes to 230 MB per hour.
    soundfile.write(project.directory / project.rows["audio"][3], np.zeros(int(hours * 360_000), np.int16), 100)


def add_long_text(project):
    project.data["features"]["words"] = make_component("TextEncoder", model="never/loaded")
    project.rows.loc[3, "text"] = "word " * 1_000_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit_project", "expected_terms"),
    [
        (partial(add_long_recording, hours=13), ["row 5", "12 hours"]),
        (partial(add_long_recording, hours=2.1), ["row 5", " 2 hours"]),
        (add_long_text, ["row 5", "200,000"]),
        (lambda project: project.data.update(seeds=10**9), ["data.seeds", "1000,"]),
        (lambda project: project.config["model"].update(projection_width=10**10), ["model.projection_width", "GB"]),
    ],
    ids=["recording", "clip", "text", "seeds", "weights"],
)
def test_oversized_input_is_rejected_in_bounded_time_and_memory(project, edit_project, expected_terms):
    project.config["trainer"]["accelerator"] = "cpu"
    edit_project(project)
    exit_code, stderr = run_forked_command(60, project.write_arguments("fit"), extra_memory_bytes=1_500_000_000)
    assert exit_code == 1
    assert all(term in stderr for term in expected_terms), stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_edge_case_audio_and_text_give_finite_predictions(project, tiny, capfd):
    project.add_audio()
    project.rows = project.rows[:44]
    formats = [(8000, "PCM_U8", 1, 1), (96_000, "PCM_24", 6, 1), (44_100, "PCM_32", 2, 0.01), (48_000, "FLOAT", 1, 0.5)]
    for path, (sample_rate, subtype, channel_count, seconds) in zip(project.rows["audio"], formats, strict=False):
        waveform = np.tile(make_tone(300, seconds, sample_rate)[:, None], channel_count)
        soundfile.write(path, waveform, sample_rate, subtype)
    soundfile.write(project.rows["audio"][4], np.zeros(8000), 16_000)
    project.rows.loc[:3, "text"] = ["", "None", "😀", "good " * 10_000]
    project.data["features"] = {
        "wav2vec2": make_component("SpeechEncoder", model=tiny("wav2vec2")),
        "whisper": make_component("SpeechEncoder", model=tiny("whisper")),
        "smile": make_component("OpenSmile"),
        "words": make_component("TextEncoder", model=tiny("bert")),
    }
    predictions = project.fit().predictions
    assert predictions["id"].nunique() == 44
    assert np.isfinite(predictions["prediction"]).all()
    assert "1 texts" in capfd.readouterr().err


def test_batch_size_is_halved_after_out_of_memory():
    batch_sizes = []

    def double_items(batch, max_batch_size):
        batch_sizes.append(len(batch))
        if len(batch) > max_batch_size:
            torch.empty(1 << 60, dtype=torch.uint8)
        return [2 * item for item in batch]

    def map_batches(max_batch_size):
        process_batch = partial(double_items, max_batch_size=max_batch_size)
        return InferenceRuntime(torch.device("cpu")).map_batches(range(16), [10] * 16, process_batch)

    assert map_batches(max_batch_size=5) == list(range(0, 32, 2))
    assert batch_sizes[0] == 16
    assert all(size <= 5 for size in batch_sizes[2:])
    with pytest.raises(InputError, match="memory"):
        map_batches(max_batch_size=0)
