"""Share a job's GPUs between SkyRL's policy and its inference engines."""

import math

from rlslurm.config.settings import Settings
from rlslurm.errors import InputError

PLACEMENT, ENGINE = "trainer.placement", "generator.inference_engine"
COLOCATE, NODES, PER_NODE = (
    f"{PLACEMENT}.{name}" for name in ("colocate_all", "policy_num_nodes", "policy_num_gpus_per_node")
)
ENGINES, LOCAL = f"{ENGINE}.num_engines", f"{ENGINE}.run_engines_locally"
WIDTHS = [f"{ENGINE}.{kind}_parallel_size" for kind in ("tensor", "pipeline", "data")]


def _given(settings: Settings) -> dict[str, int]:
    given = {}
    for key in (COLOCATE, LOCAL, NODES, PER_NODE, ENGINES, *WIDTHS):
        if (override := settings.overrides.get(key)) and override.prefix != "~":
            value, switch = override.value, key in (COLOCATE, LOCAL)
            if not (type(value) is bool if switch else type(value) is int and value > 0):
                kind = "true or false" if switch else "a whole number above 0"
                raise InputError(f"{key} must be {kind}", f"{override.text!r} comes from {override.origin}")
            given[key] = value
    return given


def layout(settings: Settings) -> dict[str, int]:
    """One GPU trains and the rest sample. Where that leaves no room for the engines, the two take turns."""
    given, devices, total = _given(settings), settings.ray_devices_per_node, settings.devices
    width = math.prod(given.get(key, 1) for key in WIDTHS) if given.get(LOCAL, True) else 0
    nodes, per_node, engines = given.get(NODES, 1), given.get(PER_NODE, 1), given.get(ENGINES, 1)

    def refuse(problem: str, fix: str) -> InputError:
        origins = (f"{settings.overrides[key]} comes from {settings.overrides[key].origin}" for key in given)
        return InputError(problem, f"the job has {settings.ray_nodes} node(s) × {devices} GPU(s)", *origins, fix=fix)

    if nodes > settings.ray_nodes or per_node > devices:
        raise refuse(f"a policy on {nodes} node(s) × {per_node} GPU(s) does not fit", "a smaller policy, or --nodes")
    if engines * width > total:
        raise refuse(f"{engines} engine(s) × {width} GPU(s) do not fit", "fewer or smaller engines, or --nodes")

    spare = total - nodes * per_node
    if not given.get(COLOCATE, spare < engines * width):
        if spare < engines * width:
            raise refuse(
                f"the policy leaves {spare} GPU(s), and the engines need {engines * width}",
                f"{COLOCATE}=true, fewer GPUs for either, or --nodes",
            )
        engines = given.get(ENGINES, spare // width if width else 1)
        return {COLOCATE: False, NODES: nodes, PER_NODE: per_node, ENGINES: engines}

    shapes = [
        {COLOCATE: True, NODES: count, PER_NODE: each, ENGINES: count * each // width}
        for count in ([nodes] if NODES in given else range(1, settings.ray_nodes + 1))
        for each in ([per_node] if PER_NODE in given else range(1, devices + 1))
        if width and count * each % width == 0 and (ENGINES not in given or count * each == engines * width)
    ]
    if not shapes:
        raise refuse(
            "the policy and the engines share GPUs, so they need the same number, and no layout gives that",
            f"leave {ENGINES} or the policy's size unset, or give each its own GPUs",
        )
    return max(shapes, key=lambda shape: shape[ENGINES])  # Of equals, the first has the fewest nodes.
