"""Investigations one after another, or spread over a Ray cluster whose nodes share a folder."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from glassbox.backends.table import require_extra
from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress, Say, silent
from glassbox.core.schema import Json
from glassbox.tools.lab import Lab

Job = TypeVar("Job")
Work = Callable[[Lab, Job, Say], Json]
_RETRIES = 3


def spread(
    work: Work[Job], jobs: Sequence[Job], home: Path, ray: str | None, progress: Progress, say: Say
) -> Iterator[tuple[Job, Json]]:
    """Each job with its result, or with its `error`, as it ends. `ray` is the cluster's address."""
    if ray and jobs:
        with redirect_stdout(sys.stderr):  # Ray prints there when a node dies.
            yield from _on_cluster(work, jobs, home.resolve(), ray, progress)
        return
    with Lab(home, progress=progress) as lab:
        yield from ((job, _outcome(work, lab, job, say)) for job in jobs)


def _outcome(work: Work[Job], lab: Lab, job: Job, say: Say) -> Json:
    try:
        return work(lab, job, say)
    except GlassboxError as error:
        return {"error": error.message}


def _on_cluster(
    work: Work[Job], jobs: Sequence[Job], home: Path, address: str, progress: Progress
) -> Iterator[tuple[Job, Json]]:
    """A node takes one job at a time. If it dies, another goes on from the job's notebook."""
    require_extra("ray", "ray", "A cluster")
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise GlassboxError("unreachable", f"No Ray cluster answers at {address} ({error}). Run ray start.") from None
    home.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".cluster", dir=home) as mark:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
            needs: Json = {
                f"num_{kind.lower()}s": min((n.get(kind, 0) for n in nodes), default=1) for kind in ("CPU", "GPU")
            }
            remote: Any = ray.remote(max_retries=_RETRIES, **needs)(_on_node)
            waiting = {remote.remote(work, job, Path(mark), Path.cwd()): job for job in jobs}
            while waiting:
                progress(f"{len(waiting)} of {len(jobs)} left", 1 - len(waiting) / len(jobs))
                for ended in ray.wait(list(waiting), timeout=1)[0]:
                    try:
                        result = ray.get(ended)
                    except ray.exceptions.RayError as error:
                        result = {"error": f"The node failed: {str(error).strip().splitlines()[-1][:300]}"}
                    yield waiting.pop(ended), result
    finally:
        ray.shutdown()


def _on_node(work: Work[Job], job: Job, mark: Path, folder: Path) -> Json:
    if not mark.exists():
        return {"error": "A node does not see the investigations' folder. Mount it at the same path on all of them."}
    if folder.is_dir():
        os.chdir(folder)  # A model's path starts from there.
    with Lab(mark.parent, progress=silent) as lab:
        return _outcome(work, lab, job, lambda line: None)
