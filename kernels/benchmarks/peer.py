"""Time one peer on one job, and print its seconds a step and peak memory as JSON. `steps.py` calls this."""

import argparse
import json
import statistics
import time
from itertools import pairwise
from typing import Any

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("peer", choices=["trl", "trl-static", "trl-liger", "trl-rmkit", "unsloth", "transformers"])
parser.add_argument("job", choices=["online", "rm", "dpo", "score"])
for name in ("--model", "--reward", "--data", "--out"):
    parser.add_argument(name)
for name in ("--batch", "--micro", "--steps"):
    parser.add_argument(name, type=int)
parser.add_argument("--4bit", dest="in_4bit", action="store_true")
given = parser.parse_args()
if given.peer == "unsloth":
    from unsloth import FastLanguageModel  # it patches the libraries below as it is imported

import torch  # noqa: E402
import transformers  # noqa: E402

GPU = torch.cuda.is_available()
LOAD = {"dtype": torch.bfloat16 if GPU else torch.float32, "device_map": "cuda" if GPU else "cpu"}
LORA = {"r": 16, "lora_alpha": 32, "target_modules": [f"{n}_proj" for n in ("q", "k", "v", "o", "gate", "up", "down")]}
torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for every new length, which slows each peer


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def read_rows() -> list[dict[str, str]]:
    with open(given.data) as file:  # noqa: PTH123
        return [json.loads(line) for line in file]


def load_scorer(path: str, tokenizer: Any) -> Any:
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained(path, num_labels=1, pad_token_id=tokenizer.pad_token_id, **LOAD)


def time_scoring(tokenizer: Any) -> float:
    """The stock model on length-sorted batches, tokenising included."""
    model, rows = load_scorer(given.model, tokenizer), read_rows()
    with torch.inference_mode():
        model(**tokenizer([rows[0]["prompt"]], return_tensors="pt").to(model.device))
        started = now()
        texts = [row["prompt"] + row[side] + tokenizer.eos_token for row in rows for side in ("chosen", "rejected")]
        ids = sorted(tokenizer(texts)["input_ids"], key=len)
        batches = (
            tokenizer.pad({"input_ids": ids[i : i + given.micro]}, return_tensors="pt")
            for i in range(0, len(ids), given.micro)
        )
        torch.cat([model(**batch.to(model.device), use_cache=False).logits for batch in batches]).cpu()
    return now() - started


def time_training(tokenizer: Any) -> list[float]:
    import datasets
    import peft
    import trl

    ends = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now())

    if given.peer == "unsloth":
        model, tokenizer = FastLanguageModel.from_pretrained(
            given.model, max_seq_length=1024, load_in_4bit=given.in_4bit
        )
        model = FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=given.in_4bit and "unsloth", **LORA)
    elif given.job == "rm":
        model = peft.get_peft_model(load_scorer(given.model, tokenizer), peft.LoraConfig(task_type="SEQ_CLS", **LORA))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(given.model, **LOAD)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    if given.peer == "trl-rmkit":
        import rmkit

        rmkit.speed_up(model)
    settings = {
        "output_dir": given.out,
        "max_steps": given.steps,
        "learning_rate": 3e-6,
        "bf16": GPU,
        "use_cpu": not GPU,
    }
    settings |= {"per_device_train_batch_size": given.micro, "gradient_accumulation_steps": given.batch // given.micro}
    settings |= {"gradient_checkpointing": given.in_4bit, "use_liger_kernel": given.peer == "trl-liger"}
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": given.steps}
    parts = {"model": model, "processing_class": tokenizer, "callbacks": [Stopwatch()]}
    parts["train_dataset"] = datasets.Dataset.from_list(read_rows()[: given.batch * given.steps])
    if given.job == "online":
        from trl.experimental import online_dpo

        settings |= {"max_new_tokens": 53, "temperature": 0.7, "missing_eos_penalty": 1.0}
        config = online_dpo.OnlineDPOConfig(
            cache_implementation="static" if given.peer == "trl-static" else None, **settings
        )
        reward = load_scorer(given.reward, tokenizer)
        online_dpo.OnlineDPOTrainer(
            args=config, reward_funcs=reward, reward_processing_classes=tokenizer, **parts
        ).train()
    elif given.job == "rm":
        trl.RewardTrainer(args=trl.RewardConfig(**settings), **parts).train()
    else:
        trl.DPOTrainer(args=trl.DPOConfig(**settings), **parts).train()
    return [after - before for before, after in pairwise(ends)]


words = transformers.AutoTokenizer.from_pretrained(given.model)
words.pad_token = words.pad_token or words.eos_token
times = [time_scoring(words)] if given.job == "score" else time_training(words)
result = {"seconds": statistics.median(times), "fastest": min(times), "slowest": max(times)}
print(json.dumps(result | {"gib": torch.cuda.max_memory_allocated() / 2**30 if GPU else 0}))
