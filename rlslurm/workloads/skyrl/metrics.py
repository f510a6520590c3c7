"""The metrics of SkyRL's clients."""

COLUMNS = {
    "reward": "rollout/avg_reward|reward",
    "pass@group": "rollout/pass_at_group",
    "loss": "train/total_loss:sum|loss",
    "grad norm": r"train/skyrl\.ai/grad_norm",
    "seconds": "time/step_seconds",
}
