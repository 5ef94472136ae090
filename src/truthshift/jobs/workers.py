"""Where a model's jobs run. The default is this process."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeAlias, TypeVar

from truthshift.engine.requests import OnPass, ignore_pass

TaskResult = TypeVar("TaskResult")
#: Creates the state that a job's shards share, and returns the function from a shard's index to its result.
CreateWorker: TypeAlias = Callable[[OnPass], Callable[[int], TaskResult]]


class Workers:
    """The functions that are passed to these methods may be pickled, so they must not use the run directory."""

    def map_shards(
        self,
        create_worker: CreateWorker[TaskResult],
        indices: Sequence[int],
        on_pass: OnPass = ignore_pass,
        overlap: bool = False,
    ) -> Generator[tuple[int, TaskResult], None, None]:
        """Yield each shard's index and result, in any order.

        With `overlap`, two threads take turns on the model. One tokenises or aggregates while the other has the device.
        """
        compute = create_worker(on_pass)
        if not overlap:
            yield from ((index, compute(index)) for index in indices)
            return
        pool, pending = ThreadPoolExecutor(2), deque[tuple[int, Future[TaskResult]]]()
        try:
            for index in indices:
                pending.append((index, pool.submit(copy_context().run, compute, index)))
                if len(pending) > 2:
                    yield pending[0][0], pending.popleft()[1].result()
            yield from ((index, future.result()) for index, future in pending)
        finally:
            pool.shutdown(cancel_futures=True)

    def run_task(self, task: Callable[[], TaskResult]) -> TaskResult:
        return next(self.map_shards(lambda on_pass: lambda index: task(), [0]))[1]

    def run_on_each_replica(self, task: Callable[[], TaskResult]) -> list[TaskResult]:
        """A job calls this before any other method that runs the model."""
        return [self.run_task(task)]
