# GRPO on sums that a function can check. docs/policy-training.md has the commands.
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward_model: train/arithmetic.py:correct
learning_rate: 5.0e-4
batch_size: 4
num_generations: 8
max_new_tokens: 16
max_steps: 20
eval_limit: 64
eval_steps: 10
