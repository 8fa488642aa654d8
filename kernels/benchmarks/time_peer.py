"""Time one peer on one job, at each of the job's micro-batch sizes. `steps.py` starts this.

The peer's own trainer runs the loop, the forward and backward passes and the optimiser. It gets the step's rows sorted
by length and already collated, and cuDNN attention is off, since it plans afresh for every length.
"""

# ruff: noqa: E402

from jobs import Entry

ENTRY = Entry.from_command_line()
if ENTRY.contestant == "unsloth":
    from unsloth import FastLanguageModel, FastModel  # it patches the libraries below, so it must come first

import json
import math
import os
import tempfile
import time
from collections import defaultdict
from typing import Any

import datasets
import peft
import torch
import transformers
import triton
import trl
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

JOB = ENTRY.job
LONG_STEP_SECONDS = 5
CLOSE_TO_BEST = 1.3
MOST_TRIES = 3
WARM_UP_ROWS = (2, 3, 8)  # steps of several shapes, after which most compilers stop specialising
TRITON_KERNELS: list[object] = []
triton.knobs.runtime.jit_post_compile_hook = lambda **found: TRITON_KERNELS.append(found["repr"])


def has_gpu() -> bool:
    return torch.cuda.is_available()


def now() -> float:
    if has_gpu():
        torch.cuda.synchronize()
    return time.perf_counter()


def compilations() -> int:
    """A number that grows whenever torch.compile or Triton compiles."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] + len(TRITON_KERNELS)


class Sweep:
    """Which micro-batch size each step takes: all in turn, and then again those that compiled or look promising."""

    def __init__(self) -> None:
        self.seconds: dict[int, list[float]] = defaultdict(list)
        self._waiting = list(JOB.micro_batches)
        self._repeated = False

    def record(self, size: int, seconds: float, compiled: bool) -> None:
        self.seconds[size].append(seconds)
        if compiled and len(self.seconds[size]) < MOST_TRIES:
            self._waiting.append(size)

    def next_size(self) -> int | None:
        if not self._waiting and not self._repeated:
            self._repeated = True
            fastest = min(self.seconds[self.best()])
            if fastest < LONG_STEP_SECONDS:
                self._waiting = [size for size, times in self.seconds.items() if min(times) <= CLOSE_TO_BEST * fastest]
        return self._waiting.pop(0) if self._waiting else None

    def best(self) -> int:
        return min(self.seconds, key=lambda size: min(self.seconds[size]))

    def report(self) -> None:
        """The peer is credited with its fastest step."""
        by_size = {size: min(times) for size, times in self.seconds.items()}
        best = self.best()
        ENTRY.report(seconds=by_size[best], micro_batch=best, by_micro_batch=by_size, trl=trl.__version__)


def read_rows() -> list[dict[str, str]]:
    """Longest first."""

    def length(row: dict[str, str]) -> int:
        return len(row["prompt"].split()) + max(len(row.get(side, "").split()) for side in ("chosen", "rejected"))

    return sorted(map(json.loads, ENTRY.data.read_text().splitlines()), key=length, reverse=True)


def load(auto: Any, name: str) -> Any:
    half = has_gpu() and JOB.lora_targets is not None  # weights that all train are fp32, as in rmkit
    dtype = torch.bfloat16 if half else torch.float32
    return auto.from_pretrained(ENTRY.folder / name, dtype=dtype, device_map="cuda" if has_gpu() else "cpu")


def load_in_unsloth(lora: dict[str, Any]) -> tuple[Any, Any]:
    path = str(ENTRY.folder / JOB.model)
    checkpointing = {"use_gradient_checkpointing": "unsloth" if JOB.checkpointing else False}
    loading = {"max_seq_length": 8192, "load_in_4bit": JOB.in_4bit, **checkpointing}
    loader = FastLanguageModel
    if JOB.command == "train-rm":
        loading["num_labels"] = 1
        if JOB.shape != "llama-1b":  # its Llama code tells a classifier by itself
            loader = FastModel
            lora = lora | {"task_type": "SEQ_CLS", "target_modules": "all-linear"}
    if JOB.lora_targets is None:
        all_in_fp32 = {"full_finetuning": True, "float32_mixed_precision": True}
        return FastModel.from_pretrained(path, **loading, **all_in_fp32)
    model, tokenizer = loader.from_pretrained(path, **loading)
    return loader.get_peft_model(model, **checkpointing, **lora), tokenizer


def load_trainable(tokenizer: Any) -> tuple[Any, Any]:
    lora: dict[str, Any] = {"r": 16, "lora_alpha": 32}
    if JOB.lora_targets:
        lora["target_modules"] = list(JOB.lora_targets)
    if ENTRY.contestant == "unsloth":
        return load_in_unsloth(lora)
    is_reward = JOB.command == "train-rm"
    auto = transformers.AutoModelForSequenceClassification if is_reward else transformers.AutoModelForCausalLM
    model = load(auto, JOB.model)
    if JOB.lora_targets is not None:
        lora.setdefault("target_modules", "all-linear")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS" if is_reward else "CAUSAL_LM", **lora))
    if ENTRY.contestant == "trl-rmkit":
        import rmkit

        rmkit.speed_up(model)
    return model, tokenizer


def build_trainer(tokenizer: Any) -> Any:
    model, tokenizer = load_trainable(tokenizer)
    settings = {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": 100,  # the sweep ends sooner
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "learning_rate": 3e-6,
        "max_length": 8192,
        "bf16": has_gpu(),
        "use_cpu": not has_gpu(),
        "gradient_checkpointing": JOB.checkpointing,
        "use_liger_kernel": ENTRY.contestant == "trl-liger",
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    parts = {"model": model, "processing_class": tokenizer, "train_dataset": datasets.Dataset.from_list(read_rows())}
    if JOB.command == "train-rm":
        settings["liger_kernel_config"] = {"fused_linear_cross_entropy": False}  # it needs a language model's head
        return RewardTrainer(args=RewardConfig(**settings), **parts)
    if JOB.command == "dpo":
        return DPOTrainer(args=DPOConfig(**settings), **parts)
    reward = load(transformers.AutoModelForSequenceClassification, JOB.reward_model)
    parts |= {"reward_funcs": reward, "reward_processing_classes": tokenizer}
    if JOB.command == "grpo":
        del settings["max_length"]
        settings |= {"num_generations": JOB.samples, "per_device_train_batch_size": JOB.samples}
        return GRPOTrainer(args=GRPOConfig(**settings, max_completion_length=JOB.new_tokens, temperature=0.7), **parts)
    settings |= {"max_new_tokens": JOB.new_tokens, "temperature": 0.7, "missing_eos_penalty": 1.0, "max_length": 512}
    if ENTRY.contestant == "trl-static":
        settings["cache_implementation"] = "static"
    return OnlineDPOTrainer(args=OnlineDPOConfig(**settings), **parts)


class SweepingSteps(transformers.TrainerCallback):
    """Makes each of a trainer's steps the job's whole batch, cut at the sweep's next size. The first few warm up."""

    def __init__(self, trainer: Any, sweep: Sweep) -> None:
        self._sweep = sweep
        self._rows = list(trainer.train_dataset)
        self._collate = trainer.data_collator
        self._micro_step = trainer.training_step
        self._size: int | None = None
        self._trainer = trainer
        self._warm_ups = list(WARM_UP_ROWS[:2] if JOB.checkpointing else WARM_UP_ROWS)
        self._batches = self._next_warm_up()
        self._started = 0.0
        self._compilations = 0
        trainer.training_step = self._step
        trainer.add_callback(self)

    def _next_warm_up(self) -> list[Any]:
        rows = self._rows[-self._warm_ups.pop(0) :]
        return self._cut(rows, len(rows) * JOB.samples)

    def _cut(self, rows: list[Any], size: int) -> list[Any]:
        """The input of each micro-step."""
        if JOB.command != "grpo":
            return [self._collate(rows[start : start + size]) for start in range(0, len(rows), size)]
        # GRPO samples the whole batch in its first micro-step, and cuts it by itself into `size` samples at a time.
        samples = [row for row in rows for _ in range(JOB.samples)]
        micro_steps = max(len(samples) // size, 1)
        self._trainer.args.per_device_train_batch_size = size
        self._trainer.args.steps_per_generation = micro_steps
        self._trainer._step = 0
        return [self._collate(samples)] * micro_steps

    def _step(self, model: Any, inputs: object, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._compilations = compilations()
        self._started = now()
        try:
            return sum(self._micro_step(model, batch, *args, **kwargs) for batch in self._batches)
        except torch.OutOfMemoryError:
            self._started = -math.inf
        torch.cuda.empty_cache()
        return torch.zeros((), device="cuda")

    def on_step_end(self, args: object, state: object, control: Any, **_: object) -> None:
        if self._warm_ups:
            self._batches = self._next_warm_up()
            return
        if self._size is None:
            print(describe(self._trainer.model))
            self._trainer.optimizer.state.clear()  # it would take memory from the others, and the next step remakes it
            ENTRY.wait_for_turn()
        else:
            self._sweep.record(self._size, now() - self._started, compiled=compilations() > self._compilations)
        self._size = self._sweep.next_size()
        if self._size is None:
            control.should_training_stop = True
            return
        self._batches = self._cut(self._rows, self._size)


@torch.inference_mode()
def time_scoring(tokenizer: Any, sweep: Sweep) -> None:
    """The stock model on length-sorted batches, tokenising included."""
    model = load(transformers.AutoModelForSequenceClassification, JOB.model)
    texts = [row["prompt"] + row[side] + tokenizer.eos_token for row in read_rows() for side in ("chosen", "rejected")]
    model(**tokenizer(texts[:1], return_tensors="pt").to(model.device))
    ENTRY.wait_for_turn()
    for size in iter(sweep.next_size, None):
        started = now()
        ids = sorted(tokenizer(texts)["input_ids"], key=len)
        scores = []
        for start in range(0, len(ids), size):
            batch = tokenizer.pad({"input_ids": ids[start : start + size]}, return_tensors="pt")
            scores.append(model(**batch.to(model.device), use_cache=False).logits)
        torch.cat(scores).cpu()
        sweep.record(size, now() - started, compiled=False)


def describe(model: torch.nn.Module) -> str:
    """What the peer made of its settings, which a fair comparison depends on."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    types = sorted({str(weight.dtype) for weight in trained})
    checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    return f"{sum(map(torch.numel, trained)):,} weights trained in {', '.join(types)}. Checkpointing: {checkpointed}."


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENTRY.folder / JOB.model)
    sweep = Sweep()
    if JOB.command == "score":
        time_scoring(tokenizer, sweep)
    else:
        trainer = build_trainer(tokenizer)
        SweepingSteps(trainer, sweep)
        trainer.train()
    sweep.report()
    os._exit(0)  # a tidy exit takes seconds


if __name__ == "__main__":
    main()
