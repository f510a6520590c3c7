"""The metrics of verl."""

COLUMNS = {
    "reward": "critic/score/mean",
    "validation": "val-core/.*/(acc|reward)/mean@.*",
    "grad norm": "actor/grad_norm",
    "length": "response_length/mean",
    "seconds": "timing_s/step",
}
