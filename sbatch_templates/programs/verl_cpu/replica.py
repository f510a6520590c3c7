"""Carry verl's generation requests, in batches, to the sampler in each rank."""

import asyncio
from dataclasses import dataclass
from typing import Any

from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

# verl sends a step's prompts one at a time; a pause this long is taken as the end of them.
_QUIET_SECONDS = 0.1

# Batches still taking prompts, by rank and sampling parameters. Each request gets a new copy of its Route.
_open: dict[tuple[int, str], tuple[list[list[int]], "asyncio.Task[Any]"]] = {}


def _answer_in_rank(actor: Any, prompts: list[list[int]], params: dict[str, Any]) -> Any:
    if hasattr(actor, "server_adapter"):  # A rank of a separate pool, which only samples.
        return actor.server_adapter.answer(prompts, params)
    (sampler,) = (role.rollout for role in actor.worker_dict.values() if getattr(role, "rollout", None))
    return sampler.answer(prompts, params)


@dataclass(frozen=True)
class Route:
    """What verl calls as `server.generate.remote(...)`. A real server would cost one more import of torch."""

    rank: int
    actor: Any

    @property
    def generate(self) -> "Route":
        """Mimic a method of a Ray actor."""
        return self

    async def remote(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_request: Any) -> Any:
        """Add a prompt to the open batch and wait for its response."""
        key = self.rank, repr(sampling_params)
        if key not in _open:
            _open[key] = [], asyncio.create_task(self._send_when_quiet(key, sampling_params))
        prompts, responses = _open[key]
        position = len(prompts)
        prompts.append(prompt_ids)
        return (await asyncio.shield(responses))[position]

    async def _send_when_quiet(self, key: tuple[int, str], params: dict[str, Any]) -> Any:
        prompts, seen = _open[key][0], 0
        while seen < len(prompts):
            seen = len(prompts)
            await asyncio.sleep(_QUIET_SECONDS)
        del _open[key]
        return await self.actor.__ray_call__.remote(_answer_in_rank, prompts, params)


class InRankReplica(RolloutReplica):
    """A replica with no servers, so verl's calls to put them to sleep and wake them do nothing."""

    async def launch_servers(self) -> None:
        """Point verl at this replica's rank."""
        if self.world_size != 1:
            raise ValueError("the CPU sampler needs actor_rollout_ref.rollout.tensor_model_parallel_size=1")
        self._server_address = f"rank-{self.replica_rank}"
        self._server_handle = Route(self.replica_rank, self.workers[0])


RolloutReplicaRegistry.register("transformers", lambda: InRankReplica)
