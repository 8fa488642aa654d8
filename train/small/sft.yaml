# Step 1 of the small twin of ../tldr-online-dpo.yaml, on Anthropic's helpfulness pairs.
# a.jsonl and b.jsonl are the odd and even lines of 2,808 pairs. validation.jsonl holds 300 others, and test.jsonl 418 more.
#   rmkit train-sft --config train/small/sft.yaml --data a.jsonl --eval-limit 50 --out runs/sft
model: EleutherAI/pythia-14m
lora: false
learning_rate: 3.0e-4
warmup_steps: 0.05
max_length: 256
max_new_tokens: 96
