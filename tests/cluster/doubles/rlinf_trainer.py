"""A stand-in for RLinf v0.3's train_embodied_agent.py: its command line, Ray start-up, checkpoints and table.

It dies half way through the save of the step that a file named `crash` holds.
"""

import json
import os
import sys
from pathlib import Path


def table(step, total, sections):
    """RLinf's Metric Table: 120 columns, and three cells a row, each cut to its width."""

    def fit(text, width):
        return text.ljust(width) if len(text) <= width else text[: width - 1] + "…"

    lines = ["", f"╭{'─' * 118}╮", f"├{' Metric Table ':─^118}┤"]
    lines += [fit(f"│ Global Step: {step:4d}/{total} │ Progress: {'░' * 40} │ {step / total:6.1%}", 118) + " │"]
    lines += [fit("│ Elapsed: 00:01 │ ETA: 00:02 │ Step Time: 1.000s", 118) + " │"]
    for heading, metrics in sections.items():
        cells = [f"{name}={value}" for name, value in sorted(metrics.items())] + ["", ""]
        rows = (zip(cells[i : i + 3], (39, 39, 38), strict=True) for i in range(0, len(metrics), 3))
        lines += [f"├{f' {heading} ':─^118}┤", f"│{'':118}│"]
        lines += [*("│" + "│".join(fit(*cell) for cell in row) + "│" for row in rows), f"│{'':118}│"]
    return "\n".join([*lines, f"╰{'─' * 118}╯", "", ""])


def train(config):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

    ray.init(address="auto")
    assert len(ray.nodes()) == config.cluster.num_nodes
    probe = ray.remote(num_cpus=0)(lambda: dict(os.environ))
    seen = ray.get([probe.options(scheduling_strategy=On(node["NodeID"], False)).remote() for node in ray.nodes()])
    logs, runner = Path(config.runner.logger.log_path), config.runner
    models = [config.actor.model.model_path, config.rollout.model.model_path]
    (logs / "seen.json").write_text(json.dumps({"workers": seen, "models": models}))
    first = int(runner.resume_dir.split("global_step_")[-1]) if runner.resume_dir else 0
    for step in range(first + 1, runner.max_steps + 1):
        shards = logs / runner.logger.experiment_name / f"checkpoints/global_step_{step}/actor/dcp_checkpoint"
        shards.mkdir(parents=True, exist_ok=True)
        (shards / "__0_0.distcp").touch()
        if Path("crash").exists() and int(Path("crash").read_text()) == step:
            sys.exit(-1)
        (shards / ".metadata").touch()
        text = table(step, runner.max_steps, {"Environment": {"success_once": step / 8, "return": 1.0}})
        print(text)
        with open(logs / "metrics.log", "a") as file:
            file.write(text)


if __name__ == "__main__":
    import hydra

    hydra.main(version_base="1.1", config_path="config", config_name="absent")(train)()
