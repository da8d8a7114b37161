"""Run ``affectnet extract`` twice in one process, and print the times of the second run as JSON.

The arguments are a one-row manifest, the manifest to time, and the command's other options. The first run and the
loading of the model in the second are the start-up, which does not grow with the corpus.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from typing import Any

import psutil

from affectnet.cli import main

seconds: dict[str, float] = defaultdict(float)


def measure_calls(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``function``, wrapped to add its wall time and this process's CPU time to ``seconds``."""

    def timed_function(*arguments: Any) -> Any:
        start, cpu_start = time.perf_counter(), time.process_time()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - start
        seconds[f"{name}_cpu"] += time.process_time() - cpu_start
        return result

    return timed_function


if __name__ == "__main__":
    warm_up_manifest, manifest, *options = sys.argv[1:]
    main(["extract", f"--data.manifest={warm_up_manifest}", *options])
    seconds.update(warm_up=time.time() - psutil.Process().create_time(), warm_up_cpu=time.process_time())

    encoder_class = import_module("affectnet.features").SpeechEncoder  # An earlier import would slow the start-up.
    encoder_class.load = measure_calls("load", encoder_class.load)
    encoder_class.extract = measure_calls("encoder", encoder_class.extract)
    measure_calls("total", main)(["extract", f"--data.manifest={manifest}", *options])
    print(json.dumps(seconds))
