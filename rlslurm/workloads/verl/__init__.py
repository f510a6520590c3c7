"""verl's PPO and GRPO trainer."""
