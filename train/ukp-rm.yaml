# A reward model for UKPConvArg's arguments that is worth more than counting characters. See docs/studies.md.
#   rmkit train-rm --config train/ukp-rm.yaml --data train.jsonl --eval-data test.jsonl --out runs/ukp
model: sentence-transformers/all-MiniLM-L6-v2
lora: false
learning_rate: 5.0e-5
warmup_steps: 0.1
max_length: 256
