"""The metrics of any command."""

COLUMNS = {"reward": "reward|critic/score/mean", "loss": "loss"}
