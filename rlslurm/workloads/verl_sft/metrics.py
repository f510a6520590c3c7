"""The metrics of verl's SFT trainer, and the noise in its log."""

NAMES = {
    "loss": ("train/loss",),
    "validation": ("val/loss/(.+)", "val/loss"),
    "grad norm": ("train/grad_norm",),
    "learning rate": ("train/lr",),
    "seconds": ("timing_s/step",),
}
COLUMNS = ("loss", "validation", "grad norm", "learning rate", "seconds")
LOWER_IS_BETTER = ("loss", "validation")
VALIDATION_SIGNS = ("val/loss",)
NOISE = (r"^\{'model': \{'_target_': 'verl\.",)
