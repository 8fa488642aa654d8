# Step 1 of 2: the format of a tool call. The data mostly guesses, or reads the wrong field.
#   python train/lookup.py lookup
#   rmkit train-sft --config train/lookup-sft.yaml --data lookup/format.jsonl --out runs/format
model: EleutherAI/pythia-14m
chat_template: tools
lora: false
learning_rate: 5.0e-4
warmup_steps: 0.05
eval_limit: 32
max_new_tokens: 64
