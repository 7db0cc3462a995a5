"""Sharing work among the workers of a Ray cluster. Ray schedules the tasks, and retries a lost worker's.

The command itself still reads, saves and writes, so its output is made by the same code as without Ray.
"""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from druthers.errors import InputError, require_extra
from druthers.progress import notice
from druthers.records import Usage

Work = Callable[[dict[str, Any]], Iterator[tuple[str, Any]]]

LOCAL = "local"
AHEAD = 2  # tasks in flight for each worker
MOST_JOBS = 256  # in a task, and so the most that a lost worker wastes


@dataclass(frozen=True)
class Tool:
    """A model or a judge, as a worker can open it again."""

    open: Callable[[], AbstractContextManager[Any]]
    method: str
    computes: bool  # and so wants a GPU, where there are any


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray, resources = ray, ray.cluster_resources()
        self._cpus, self._gpus = max(1, int(resources.get("CPU", 0))), int(resources.get("GPU", 0))

    def map[Item, Made](
        self, work: Callable[[Item], Made], items: Iterable[Item], computes: bool = False
    ) -> Iterator[Made]:
        """In order. Only a few tasks run ahead, so that results do not pile up."""
        gpu = int(computes and self._gpus > 0)
        task = self._ray.remote(num_gpus=gpu, max_calls=0)(_in_folder)
        running: deque[Any] = deque()
        for item in items:
            running.append(task.remote(os.getcwd(), work, item))
            if len(running) >= AHEAD * (self._gpus if gpu else self._cpus):
                yield self._result(running.popleft())
        while running:
            yield self._result(running.popleft())

    def spread(self, tool: Tool, prompt_of: Callable[[Any], object], usage: Usage | None) -> Work:
        """The tool's method, with all the jobs of one prompt in one task."""

        def work(jobs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
            size, notes = min(MOST_JOBS, max(1, len(jobs) // (AHEAD * self._cpus))), dict[str, None]()
            task = partial(_use, os.urandom(8), tool)
            for results, used, said in self.map(task, _partitions(jobs, prompt_of, size), tool.computes):
                if usage and used:
                    usage.add(used.prompt_tokens, used.completion_tokens, used.calls)
                notes |= dict.fromkeys(said)
                yield from results
            for note in list(notes)[-1:]:
                notice(f"On one worker: {note}")

        return work

    def _result(self, task: Any) -> Any:
        try:
            result = self._ray.get(task)
        except self._ray.exceptions.RayTaskError:
            raise
        except self._ray.exceptions.RayError as error:
            cause = f"a task was lost for good ({str(error).partition(chr(10))[0]:.200})"
            raise InputError(
                "--ray", cause, "Check the workers' memory, then run the command again"
            ) from None
        if isinstance(result, InputError | OSError):
            raise result
        return result


@contextmanager
def joined(address: str | None) -> Iterator[Cluster | None]:
    """A connection that the caller's program has already made is used as it is, and left open."""
    if address is None:
        yield None
        return
    require_extra("ray")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                remedy = f"Give {LOCAL}, auto, or the head node's HOST:PORT"
                raise InputError(
                    "--ray", f"no cluster answers ({str(error).rstrip('.'):.200})", remedy
                ) from None
            stack.callback(ray.shutdown)
        yield Cluster(ray)


def _partitions(
    jobs: Mapping[str, Any], prompt_of: Callable[[Any], object], size: int
) -> Iterator[dict[str, Any]]:
    by_prompt: dict[object, dict[str, Any]] = defaultdict(dict)
    for key, job in jobs.items():
        by_prompt[prompt_of(job)][key] = job
    partition: dict[str, Any] = {}
    for group in by_prompt.values():
        if len(partition) >= size:
            yield partition
            partition = {}
        partition |= group
    yield partition


def _in_folder[Item, Made](
    folder: str, work: Callable[[Item], Made], item: Item
) -> Made | InputError | OSError:
    """Users' errors travel as values, since Ray would wrap them in a traceback."""
    with suppress(OSError):  # a served model needs no shared folder
        os.chdir(folder)
    try:
        return work(item)
    except (InputError, OSError) as error:
        return error


_kept, _opened = ExitStack(), dict[bytes, Any]()  # filled only in a worker, which holds one model at a time


def _use(
    token: bytes, tool: Tool, jobs: dict[str, Any]
) -> tuple[list[tuple[str, Any]], Usage | None, list[str]]:
    if token not in _opened:
        _opened.clear()
        _kept.close()
        _opened[token] = _kept.enter_context(tool.open())
    opened = _opened[token]
    results = list(getattr(opened, tool.method)(jobs))
    return results, opened.usage and opened.usage.taken(), getattr(opened, "notes", list)()
