"""What runs are doing: their curves, their progress, and the lines of their logs that matter."""
