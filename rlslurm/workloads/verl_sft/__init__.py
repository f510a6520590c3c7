"""verl's trainer for supervised fine-tuning."""
