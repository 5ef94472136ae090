"""Runs a model's work on Ray, which is imported only here and only when it is asked for."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import torch
from huggingface_hub import constants
from platformdirs import user_cache_path

from truthshift.engine.requests import OnPass, ignore_pass
from truthshift.errors import InputError, Option, OptionError, TruthshiftError, get_first_line, require_extra
from truthshift.jobs.workers import CreateWorker, TaskResult, Workers

# Without these, starting Ray looks up an outside address and asks a cloud's metadata service where it is. Under
# `uv run`, each worker would also install the project again.
_LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_MAX_RETRIES = 3
#: How long a job waits for replicas that are not scheduled yet, as when other jobs use their GPUs.
_SCHEDULING_TIMEOUT_SECONDS = 120


class _Replica:
    """One actor. It has one model, and what the shards of one job share."""

    def __init__(self, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        self._job: str | None = None
        self._compute: Callable[[int], Any] | None = None

    def run_shard(self, job: str, worker_references: list[Any], index: int) -> tuple[int, Any]:
        """`start` is a reference inside a list, so that Ray fetches it only when it is needed."""
        import ray

        if job != self._job or not self._compute:
            self._compute = None  # frees the last job's keys and values first
            self._job, self._compute = job, ray.get(worker_references[0])(ignore_pass)
        return index, self._compute(index)


class RayWorkers(Workers):
    """A replica for each GPU of the cluster, or with no GPU for each node. Ray restarts them and retries their work."""

    def __init__(self, replica_count: int | None) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpu_count, core_count = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("GPU", "CPU"))
        self.count = replica_count or gpu_count or len(nodes)
        if not 0 < self.count <= (gpu_count or core_count):
            raise OptionError(
                "workers", self.count, f"is too many: this Ray has {gpu_count} GPUs and {core_count} cores."
            )
        thread_count = max(1, int(min(node["CPU"] for node in nodes)) // -(-self.count // len(nodes)))
        resources = {"num_gpus": 1, "num_cpus": 0} if gpu_count else {"num_cpus": thread_count}
        actor: Any = ray.remote(_Replica)
        actor = actor.options(**resources, max_restarts=-1, max_task_retries=_MAX_RETRIES)
        self._ready_actors = self._actors = [actor.remote(thread_count) for _ in range(self.count)]

    def run_on_each_replica(self, task: Callable[[], TaskResult]) -> list[TaskResult]:
        """The replicas that answer in time are the ones that get this job's work."""
        import ray

        actors_by_reference = {actor.__ray_ready__.remote(): actor for actor in self._actors}
        ready, _ = ray.wait(
            list(actors_by_reference), num_returns=len(actors_by_reference), timeout=_SCHEDULING_TIMEOUT_SECONDS
        )
        if not ready:
            raise TruthshiftError(
                f"Timed out after {_SCHEDULING_TIMEOUT_SECONDS} s: Ray scheduled 0 of {self.count} replicas."
            )
        self._ready_actors = [actors_by_reference[reference] for reference in ready]
        # A pool gives each idle actor one shard.
        return [result for _, result in self.map_shards(lambda on_pass: lambda index: task(), range(len(ready)))]

    def map_shards(
        self,
        create_worker: CreateWorker[TaskResult],
        indices: Sequence[int],
        on_pass: OnPass = ignore_pass,
        overlap: bool = False,
    ) -> Generator[tuple[int, TaskResult], None, None]:
        import ray
        from ray.util import ActorPool

        job, worker_references = uuid4().hex, [ray.put(create_worker)]
        pool: Any = ActorPool(self._ready_actors)
        try:
            yield from pool.map_unordered(
                lambda actor, index: actor.run_shard.remote(job, worker_references, index), list(indices)
            )
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise TruthshiftError(f"A shard failed after {_MAX_RETRIES} retries: {get_first_line(error)}") from error


@contextmanager
def _override_environment(**variables: str) -> Iterator[None]:
    """Ray's processes inherit the environment in which it starts."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)


@contextmanager
def _override_home(home: str) -> Iterator[None]:
    """Ray queries a cloud's metadata service unless the home directory has a cluster configuration."""
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}", "utf-8")
    with _override_environment(
        HOME=home,
        USERPROFILE=home,  # Windows ignores HOME
        PYTHONPATH=os.pathsep.join(sys.path),
        HF_HOME=constants.HF_HOME,
        HF_HUB_CACHE=constants.HF_HUB_CACHE,
        XDG_CACHE_HOME=str(user_cache_path()),
    ):
        yield


@contextmanager
def connect_to_ray(address: str, replica_count: int | None) -> Iterator[RayWorkers]:
    """Join the Ray at this address, or with `local` start one that stays on this machine's loopback."""
    require_extra("ray", "ray")
    if address == "local":
        if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in _LOOPBACK_ENVIRONMENT.items()):
            raise InputError(
                "Ray is already imported, so it can't be restricted to loopback. Start it, and pass its address."
            )
        os.environ.update(_LOOPBACK_ENVIRONMENT)  # Ray reads these when it is imported
    import ray

    was_initialized = ray.is_initialized()
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        try:
            if address == "local" and not was_initialized:
                with _override_home(home):
                    ray.init("local", include_dashboard=False, log_to_driver=False)
            elif not was_initialized:
                ray.init(address, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Can't reach {Option('ray', address)}: {get_first_line(error)}") from error
        try:
            yield RayWorkers(replica_count)
        finally:
            if not was_initialized:
                ray.shutdown()
