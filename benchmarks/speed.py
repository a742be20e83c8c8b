"""glassbox against its peers and its first release: the same work, in one run, with the results compared.

    python run.py --extra peers --extra ndif python benchmarks/speed.py [WORK ...]

The two kinds of `das` also need pyvene: python run.py python -m pip install -c constraints.txt pyvene==0.1.8

Each measurement has a fresh process, for its peak memory, and glassbox runs before and after its peers. Models are
loaded and warmed outside the clock, except in `whole`. glassbox is timed through its public tool, from an empty cache,
with its baselines, record and plot. `timings.py` and `timings_das.py` have each piece of work.
"""

import argparse
import io
import json
import os
import platform
import resource
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path
from statistics import mean, median

import numpy as np
import timings
import timings_das
import torch

ROOT = Path(__file__).parents[1]
RELEASE = "16d60cc"
WORK = {  # The peers, and how far their results may be from glassbox's
    "whole": (("TransformerLens",), None),
    "verify": (("release",), 1e-3),
    "again": (("release",), None),
    "heads": (("TransformerLens", "Nnsight", "release"), 1e-4),
    "early": (("TransformerLens",), 1e-4),
    "smollm2": (("TransformerLens", "release"), 1e-4),
    "stream": (("TransformerLens",), 1e-4),
    "paths": (("TransformerLens",), 1e-4),
    "attribution": (("TransformerLens", "Nnsight"), 1e-4),
    "das": (("pyvene",), None),
    "das-ioi": (("pyvene",), None),
    "command": (("Python",), 1e-6),
}
ONE_SWEEP = {"whole": "heads"}
"""These are held against the peer's head sweep, which is measured once."""
ENOUGH = 4
"""Seconds. A shorter measurement is repeated, and the median taken."""


def measure(who: str, work: str, device: str) -> dict:
    with tempfile.TemporaryDirectory() as home:
        once = (timings_das if work in timings_das.CASES else timings).prepared(who, work, device, Path(home))
        runs = [once()]
        while len(runs) < 5 and sum(run.seconds for run in runs) < ENOUGH:
            runs.append(once())
    peak = max(resource.getrusage(each).ru_maxrss for each in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) * 1024
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak
    return runs[0]._asdict() | {"seconds": median(run.seconds for run in runs), "peak": peak}


def apart(who: str, work: str, device: str) -> dict:
    """Measure in a new process. For the release, that imports its source from this clone's history."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TQDM_DISABLE": "1"}
        if who == "release":
            source = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(source)) as archive:
                archive.extractall(folder, filter="data")
            environment["PYTHONPATH"] = f"{folder}/src"
        command = [sys.executable, __file__, work, "--device", device, "--only", who]
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout.splitlines()[-1])


of_peer = cache(apart)


def compare(work: str, device: str) -> None:
    names, within = WORK[work]
    own = [apart("glassbox", work, device)]
    peers = {name: of_peer(name, ONE_SWEEP.get(work, work), device) for name in names}
    own.append(apart("glassbox", work, device))
    seconds = mean(each["seconds"] for each in own)
    both = " and ".join(f"{each['seconds']:.2f}" for each in own)
    print(f"{work}: glassbox {both} s, {own[0]['peak'] / 1e9:.1f} GB. {own[0]['note']}", flush=True)
    for name, peer in peers.items():
        ratio = f"{peer['seconds'] / seconds:.2f} times"
        print(f"  {name} {peer['seconds']:.2f} s, {peer['peak'] / 1e9:.1f} GB: {ratio}. {peer['note']}", flush=True)
        if within:
            difference = np.abs(np.subtract(peer["results"], own[0]["results"])).max()
            print(f"    The results are apart by {difference:.0e}.", flush=True)
            if difference > within:
                sys.exit("That is too much.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", help="take one measurement, of glassbox or a peer")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.work[0], options.device)))
        return
    where = f"{torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}"
    print(f"{platform.machine()}, {torch.cuda.get_device_name() if options.device == 'cuda' else where}")
    for work in options.work:
        compare(work, options.device)


if __name__ == "__main__":
    main()
