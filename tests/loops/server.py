"""Imports one framework once, which is slow, and forks the ranks of each launch.

`python -m loops.server NAME` reads a launch from each line of its input, and answers each with a line of JSON.
"""

import gc
import importlib
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the other check breaks CUDA in a forked child
    "TORCHDYNAMO_DISABLE": "1",  # Megatron's fused functions are torch.compile'd
}
MOST_SECONDS = 180


def launch(loop, request):
    with tempfile.TemporaryDirectory() as name:
        folder, running = Path(name), set()
        for rank in range(request["ranks"]):
            if not (child := os.fork()):
                os._exit(run_rank(loop, {**request, "rank": rank, "store": f"{folder}/store"}, folder))
            running.add(child)
        failed = False
        while running:
            child, status = os.wait()
            running.discard(child)
            if status and not failed:
                failed = True
                for other in running:  # they would wait for the rank that failed
                    os.kill(other, signal.SIGKILL)
        log = (folder / "log").read_text(errors="replace")
        if failed:
            errors = re.findall(r"^(?:\[rank\d\]: )?([\w.]*(?:Error|Exception)\b.*|.*: error: .*)", log, re.MULTILINE)
            return {"error": "\n".join(errors) or log[-2000:], "log": log}
        return {"updates": json.loads((folder / "updates").read_text())}


def run_rank(loop, request, folder):
    signal.alarm(MOST_SECONDS)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(RANK=str(request["rank"]), WORLD_SIZE=str(request["ranks"]))
    updates, status = [], 0
    try:
        loop.run(request, updates)
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    if request["rank"] == request["ranks"] - 1:  # the last stage of a pipeline has the loss
        (folder / "updates").write_text(json.dumps(updates))
    for helper in multiprocessing.active_children():  # Megatron 0.17 leaves one after a save
        helper.terminate()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


def main():
    os.environ.update(ENVIRONMENT)
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # importing a framework prints
    loop = importlib.import_module(f"loops.{sys.argv[1]}_loop")
    gc.freeze()  # Megatron collects often
    sys.stdout.flush()
    for line in sys.stdin:
        print(json.dumps(launch(loop, json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
