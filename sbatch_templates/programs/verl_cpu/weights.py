"""Send the trained weights to samplers on other devices through Ray's object store, where a GPU run would use NCCL."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
from ray.util.queue import Queue
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry


# Ascend's engine takes this name too, so a job needs no change from one kind of device to another.
@CheckpointEngineRegistry.register("nccl")
class ObjectStoreEngine(CheckpointEngine):
    """The first training rank stores the weights once, and queues a reference to them for each sampler."""

    def __init__(self, is_master: bool = False, **_options: Any) -> None:
        self.is_master, self.samplers = is_master, 0
        self.queue: Any = None

    def prepare(self) -> Any:
        """Only the first rank has a queue to offer."""
        if self.is_master and self.queue is None:
            self.queue = Queue(actor_options={"num_cpus": 0})
        return self.queue

    @classmethod
    def build_topology(cls, ranks: int, samplers: int, prepared: list[Any]) -> tuple[dict[str, Any], ...]:
        """The arguments of init_process_group, for the training ranks and for the samplers."""
        return tuple({"queue": prepared[:1] * count, "samplers": [samplers] * count} for count in (ranks, samplers))

    def init_process_group(self, queue: Any, samplers: int) -> None:
        """Keep the first handle: Ray ends the queue when its creator drops that."""
        self.queue, self.samplers = queue if self.queue is None else self.queue, samplers

    def finalize(self) -> None:
        """Ray frees the weights with their last reference."""

    async def send_weights(self, weights: Iterable[tuple[str, Any]], **_options: Any) -> None:
        """Every rank has to read the weights, since that gathers their shards."""
        gathered = [(name, tensor.detach()) for name, tensor in weights]
        if self.is_master:
            stored = ray.put(gathered)
            for _ in range(self.samplers):
                await self.queue.put_async([stored])  # In a list, so that the queue does not fetch them itself.

    async def receive_weights(self, **_options: Any) -> AsyncIterator[tuple[str, Any]]:
        """All the weights arrive before the first is given out, so no response is sampled from a mixture."""
        (stored,) = await self.queue.get_async()
        for weight in await stored:
            yield weight
