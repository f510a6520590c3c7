"""Work around single runs: sweeps, evaluations and previews."""
