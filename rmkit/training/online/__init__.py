"""What `online-dpo` and `grpo` share."""
