# Step 3: online DPO from the SFT model, against that reward. No setting was chosen on test.jsonl.
#   rmkit online-dpo --config train/small/online-dpo.yaml --data a.jsonl --out runs/policy
#   rmkit compare --model runs/policy --baseline runs/sft --reward-model runs/independent --data test.jsonl --max-length 245 --max-new-tokens 53
model: runs/sft
reward_model: runs/rm
learning_rate: 3.0e-4
batch_size: 16
total_episodes: 640
max_prompt_length: 192
max_new_tokens: 53
temperature: 0.7
beta: 0.1
eval_limit: 100
