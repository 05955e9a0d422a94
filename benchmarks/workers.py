"""Runs steps in other processes, so that a crash, a hang or a CUDA error costs only one step."""

import multiprocessing
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

_SILENT_SECONDS = 150  # A step that says nothing for so long has hung.


class Failure(NamedTuple):
    """What went wrong, and where."""

    title: str
    details: str

    @classmethod
    def caught(cls, title: str) -> "Failure":
        """Describe the exception that is being handled, with its traceback and notes."""
        return cls(title, traceback.format_exc())


Outcome = str | Failure


class Step(NamedTuple):
    """A title, and a picklable function that yields outcomes."""

    title: str
    run: Callable[[], Iterable[Outcome]]


def _serve(connection: Connection) -> None:
    while True:
        step = connection.recv()
        try:
            for outcome in step.run():
                connection.send(outcome)
        except Exception:
            connection.send(Failure.caught(step.title))
        connection.send(None)


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, step: Step, deadline: float) -> Iterator[Outcome]:
        try:
            self._connection.send(step)
            while self._connection.poll(min(deadline - time.monotonic(), _SILENT_SECONDS)):
                if (outcome := self._connection.recv()) is None:
                    return
                yield outcome
            yield Failure(step.title, "It was stopped, since its time was up.")
        except (EOFError, OSError):
            self._process.join()
            yield Failure(step.title, f"Its process ended with status {self._process.exitcode}.")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def run_steps(
    steps: Iterable[Step], receive: Callable[[Outcome], None], workers: int, seconds: float
) -> None:
    """Hand each outcome to `receive` as it comes, one at a time.

    A process is replaced after a step with a failure, since a CUDA error spoils it for good.
    """
    deadline, turn = time.monotonic() + seconds, threading.Lock()
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def attempt(step: Step) -> None:
        if time.monotonic() >= deadline:
            with turn:
                return receive(Failure(step.title, "It was not run, since the time was up."))
        with turn:
            worker = _Worker() if idle.empty() else idle.get()
        spoiled = False
        for outcome in worker.run(step, deadline):
            spoiled |= isinstance(outcome, Failure)
            with turn:
                receive(outcome)
        return worker.close() if spoiled else idle.put(worker)

    with ThreadPoolExecutor(workers) as threads:
        list(threads.map(attempt, steps))
    while not idle.empty():
        idle.get().close()
