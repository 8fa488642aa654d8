# GRPO on sums that a function can check.
#   python train/arithmetic.py > sums.jsonl
#   rmkit grpo --config train/arithmetic-grpo.yaml --data sums.jsonl --out runs/sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward_model: train/arithmetic.py:correct
learning_rate: 5.0e-4
batch_size: 4
num_generations: 8
max_new_tokens: 16
max_steps: 20
eval_limit: 64
eval_steps: 10
