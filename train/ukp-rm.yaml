# A reward model for the arguments of UKPConvArg. docs/studies.md has the result.
#   rmkit train-rm --config train/ukp-rm.yaml --data train.jsonl --eval-data test.jsonl --out runs/ukp
model: sentence-transformers/all-MiniLM-L6-v2
lora: false
learning_rate: 5.0e-5
warmup_steps: 0.1
max_length: 256
