# Step 2 of 2: when to call the tool, and for what. Success is measured on 100 new shops, at temperature 1.
#   rmkit grpo --config train/lookup-grpo.yaml --model runs/format --data lookup/train.jsonl --eval-data lookup/test.jsonl
model: runs/format
environment: train/lookup.py:Catalogue
reward_model: check:math
learning_rate: 3.0e-4
batch_size: 16
num_generations: 4
max_new_tokens: 96
max_steps: 40
