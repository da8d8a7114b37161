"""The subprocess that runs in Trankit's environment.

It reads one JSON list of sentences per line from stdin, and writes one JSON list of their tokens per line to stdout.
"""

import gc
import json
import signal
import sys

if __name__ == "__main__":
    if sys.platform != "win32":  # SLURM sends its requeue signal to every process of a job.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    response_stream, sys.stdout = sys.stdout, sys.stderr  # Trankit prints to stdout while it loads.

    import trankit

    # The torch release that Trankit requires does not support most current GPUs.
    pipeline = trankit.Pipeline(sys.argv[1], cache_dir="weights", gpu=False)
    gc.freeze()  # Trankit calls gc.collect several times per sentence, which would traverse the whole model.
    for line in sys.stdin:
        parses = [pipeline(sentence, is_sent=True)["tokens"] for sentence in json.loads(line)]
        print(json.dumps(parses), file=response_stream, flush=True)
