"""Threads for blocking calls, any of which may never return."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, override

type _TaskQueue = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]
_IDLE_TIMEOUT_SECONDS = 60


class DaemonThreadPool(Executor):
    """Unlike in `ThreadPoolExecutor`, a call that hangs blocks neither other calls nor the exit of the process.

    Consecutive calls run on the same thread, and so usually on a core whose cache holds their data.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle_queues: list[_TaskQueue] = []

    @override
    def submit[Result](self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
        future = Future[Result]()
        future.set_running_or_notify_cancel()
        try:
            task_queue = self._idle_queues.pop()
        except IndexError:
            task_queue = queue.SimpleQueue()
            threading.Thread(target=self._run_worker, args=(task_queue,), name=self._name, daemon=True).start()
        task_queue.put((future, partial(function, *arguments, **keywords)))
        return future

    def _run_worker(self, task_queue: _TaskQueue) -> None:
        while True:
            try:
                self._run_task(task_queue, *task_queue.get(timeout=_IDLE_TIMEOUT_SECONDS))
            except queue.Empty:
                try:
                    return self._idle_queues.remove(task_queue)
                except ValueError:  # `submit` has just taken this queue
                    continue

    def _run_task(self, task_queue: _TaskQueue, future: Future[Any], call: Callable[[], Any]) -> None:
        try:
            complete_future = partial(future.set_result, call())
        except BaseException as error:
            complete_future = partial(future.set_exception, error)
        self._idle_queues.append(task_queue)  # before completion, so that the caller's next call reuses this thread
        complete_future()


BACKGROUND_EXECUTOR = DaemonThreadPool("background")  # for calls that only wait for a server
