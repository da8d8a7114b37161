"""``--speakers auto`` with pyannote's real loading code, and a pipeline with random weights."""

import io
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from conversations import SAMPLE_RATE, write_conversation
from hub_server import HubServer
from tiny_diarization import save_pipeline

from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.inference.speakers.diarization import DEFAULT_DIARIZATION_MODEL, TELEMETRY_VARIABLE, load_pipeline

pytestmark = [
    pytest.mark.usefixtures("tiny_pretrained"),
    pytest.mark.filterwarnings(r"ignore:\s*torchcodec is not installed correctly"),
]


@pytest.fixture(scope="module")
def pipeline_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TELEMETRY_VARIABLE, "false")
        return save_pipeline(tmp_path_factory.mktemp("diarization"))


@pytest.fixture(autouse=True)
def isolate_pipeline(monkeypatch):
    monkeypatch.setenv(TELEMETRY_VARIABLE, "false")
    load_pipeline.cache_clear()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HubServer(monkeypatch, tmp_path / "hub") as server:
        yield server


@pytest.mark.slow
def test_auto_equals_the_rttm_file_that_pyannote_writes(pipeline_directory, hub, capsys):
    from pyannote.audio import Pipeline

    audio = {"waveform": torch.from_numpy(write_conversation())[None], "sample_rate": SAMPLE_RATE, "uri": "call"}
    with Path("call.rttm").open("w") as file:
        Pipeline.from_pretrained(pipeline_directory)(audio).speaker_diarization.write_rttm(file)
    expected = Predictor().predict("call.wav", speakers="call.rttm")
    assert expected["speaker"].nunique() > 1

    main(["predict", "--input=call.wav", "--speakers=auto", f"--diarization_model={pipeline_directory}"])
    local_table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert hub.requests == []
    hub.repositories[DEFAULT_DIARIZATION_MODEL] = pipeline_directory
    for table in (local_table, Predictor().predict(Path("call.wav").read_bytes(), speakers="auto")):
        columns = ["speaker", "start", "end", "overlap"]
        pd.testing.assert_frame_equal(table[columns], expected[columns], atol=0.002, check_dtype=False)


@pytest.mark.slow
def test_telemetry_is_disabled_even_if_the_environment_enables_it(pipeline_directory, monkeypatch):
    from pyannote.audio.telemetry import metrics

    write_conversation()
    span_names = []
    monkeypatch.setattr(metrics.tracer, "start_as_current_span", span_names.append)  # Nothing can be exported.
    predictor = Predictor()
    for _ in range(2):  # The second call reuses the pipeline.
        monkeypatch.setenv(TELEMETRY_VARIABLE, "true")
        assert metrics.is_metrics_enabled()
        predictor.predict("call.wav", speakers="auto", diarization_model=pipeline_directory)
    assert (span_names, os.environ[TELEMETRY_VARIABLE]) == ([], "false")
    assert load_pipeline.cache_info().misses == 1


@pytest.mark.slow
def test_refused_download_explains_the_token_and_keeps_stdout_empty(hub, capsys):
    write_conversation()
    with pytest.raises(SystemExit, match="1"):
        main(["predict", "--input=call.wav", "--speakers=auto"])
    output = capsys.readouterr()
    assert output.out == ""
    for text in (f"huggingface.co/{DEFAULT_DIARIZATION_MODEL}", "HF_TOKEN", "--diarization_model"):
        assert text in output.err


@pytest.mark.slow
def test_invalid_pipelines_are_refused(pipeline_directory):
    write_conversation()
    Path("empty").mkdir()
    parameters = {"segmentation": str(pipeline_directory / "segmentation")}
    config = {"pipeline": {"name": "pyannote.audio.pipelines.VoiceActivityDetection", "params": parameters}}
    Path("vad.yaml").write_text(yaml.safe_dump(config))
    for model, message in {"empty": "cannot be loaded.*config.yaml", "vad.yaml": "is a VoiceActivityDetection"}.items():
        with pytest.raises(InputError, match=message):
            Predictor().predict("call.wav", speakers="auto", diarization_model=model)


@pytest.mark.parametrize("module", ["pyannote", "pyannote.audio"])
def test_missing_extra_names_the_install_command(monkeypatch, module):
    write_conversation()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"--speakers auto .*pip install 'affectnet\[diarization\]'"):
        Predictor().predict("call.wav", speakers="auto")
