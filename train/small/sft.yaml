# Step 1 of the small twin of ../tldr-online-dpo.yaml, on Anthropic's helpfulness pairs. docs/studies.md has the commands.
model: EleutherAI/pythia-14m
lora: false
learning_rate: 3.0e-4
warmup_steps: 0.05
max_length: 256
max_new_tokens: 96
