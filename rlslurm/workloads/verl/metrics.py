"""verl's metrics, and the noise in its log. It prints its steps in the form that any program can."""

NAMES = {
    "reward": ("critic/score/mean",),
    # The second is from before verl 0.4. A set's name may hold slashes.
    "validation": (r"val-core/(.+)/[^/]+/mean@\d+", "val/test_score/(.+)"),
    "KL": ("actor/kl_loss", "actor/reward_kl_penalty", "critic/kl", "actor/ppo_kl"),
    "grad norm": ("actor/grad_norm",),
    "length": ("response_length/mean",),
    "seconds": ("timing_s/step",),
}
COLUMNS = ("reward", "validation", "grad norm", "length", "seconds")
VALIDATION_SIGNS = ("val-core/", "val/test_score/")
NOISE = (
    "^ray init kwargs:",
    r"""^ ['"].*(?:\bnp\.\w+\(|'val-(?:core|aux)/)""",
    r"^step:\d+ - fully_async/",
    r"^\[FullyAsyncTrainer\] sample collected",
)
# pprint chooses the quotes by what fits on a line.
DUMPS = (r"\{'actor_rollout_ref':", r"""\(?['"](?:Initial|Final) validation metrics""")
COMPARED = {"VERL_REWARD_SETTINGS": "reward."}
