"""The metrics of RLinf."""

COLUMNS = {
    "reward": "env/success_once",
    "validation": "eval/success_once",
    "grad norm": "train/actor/grad_norm",
    "length": "env/episode_len",
    "seconds": "time/step",
}
