"""Handcrafted acoustic features from openSMILE."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, override

import numpy as np
import torch

from affectnet.features.base import AudioExtractor
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.cache import Cache
from affectnet.io.config.arguments import coerce_arguments

INT16_SCALE = 32768
# openSMILE takes 16-bit samples, so a larger amplitude would overflow.
MAX_AMPLITUDE = (INT16_SCALE - 1) / INT16_SCALE


class OpenSmile(AudioExtractor, stored_name="OpenSmile"):
    """Utterance-level acoustic functionals from openSMILE, such as eGeMAPS.

    openSMILE's licence allows only research and other non-commercial use.

    Args:
        feature_set: The openSMILE feature set.
        input: The audio column.
    """

    @coerce_arguments
    def __init__(
        self,
        feature_set: Literal["eGeMAPSv02", "GeMAPSv01b", "ComParE_2016", "emobase"] = "eGeMAPSv02",
        input: str = "audio",
    ) -> None:
        self.feature_set = feature_set
        self.input = input

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"feature_set": self.feature_set}

    @override
    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        return super().get_cache_key_fields(cache) | {"opensmile": version("opensmile")}

    @override
    def load(self, device: torch.device) -> None:
        import opensmile

        self._smile = opensmile.Smile(opensmile.FeatureSet[self.feature_set], opensmile.FeatureLevel.Functionals)

    @override
    def column_names(self) -> list[str]:
        return self._smile.feature_names

    @override
    def extract(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Process the clips on a pool of reusable engines. The package's API parses its config for every clip."""
        thread_count = min(torch.get_num_threads(), len(inputs))
        idle_engines: SimpleQueue[Any] = SimpleQueue()

        def process_clip(waveform: np.ndarray) -> np.ndarray:
            engine = idle_engines.get()
            try:
                return self._compute_functionals(engine, waveform)
            finally:
                idle_engines.put(engine)

        with ExitStack() as stack:
            for _ in range(thread_count):
                engine = self._create_engine()
                stack.callback(engine.free)
                idle_engines.put(engine)
            executor = stack.enter_context(ThreadPoolExecutor(thread_count or 1))
            return list(executor.map(process_clip, inputs))

    def _create_engine(self) -> Any:
        from opensmile import config

        source = str(Path(self._smile.default_config_root, config.EXTERNAL_INPUT_CONFIG))
        return self._smile._smile(self._smile._options() | {"source": source, "sampleRate": SAMPLE_RATE, "nBits": 16})

    def _compute_functionals(self, engine: Any, waveform: np.ndarray) -> np.ndarray:
        """Return the functionals of one clip, or NaN if it is too short."""
        from opensmile import config

        outputs: list[np.ndarray] = []
        samples = (np.clip(waveform, -1, MAX_AMPLITUDE) * INT16_SCALE).astype(np.int16)
        engine.external_sink_set_callback_ex(
            config.EXTERNAL_OUTPUT_COMPONENT, lambda values, _: outputs.append(values.copy())
        )
        engine.external_audio_source_write_data(config.EXTERNAL_SOURCE_COMPONENT, samples.tobytes())
        engine.external_audio_source_set_eoi(config.EXTERNAL_SOURCE_COMPONENT)
        engine.run()
        engine.reset()
        return outputs[0].ravel() if outputs else np.full(len(self.column_names()), np.nan, np.float32)
