# Step 2: the reward, from the SFT model. With another --model and other rows, it also makes an independent one.
#   rmkit train-rm --config train/small/rm.yaml --data a.jsonl --eval-data validation.jsonl --out runs/rm
#   rmkit train-rm --config train/small/rm.yaml --model EleutherAI/pythia-14m --data b.jsonl --eval-data validation.jsonl --out runs/independent
model: runs/sft
lora: false
learning_rate: 5.0e-5
max_length: 256
