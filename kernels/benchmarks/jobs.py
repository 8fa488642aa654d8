"""The jobs of the speed table, and what the scripts that time one have in common."""

import argparse
import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from workload import REWARD_SUFFIX, LogNormal

READY = "Ready to be timed."
RESULT = "Result: "
TINY_BATCH = 4
LARGE_BYTES = 2**21
INITIAL_STD = 0.02  # of the matrices that transformers draws


@dataclass(frozen=True)
class Job:
    """One step's work. Every step of every contestant takes the same `batch` rows."""

    title: str
    command: Literal["train-rm", "dpo", "online-dpo", "grpo", "score"]
    shape: str
    data: str
    batch: int  # pairs, or prompts
    peers: tuple[str, ...] = ()
    micro_batches: tuple[int, ...] = (8, 16, 32)  # each peer tries them all
    lora_targets: tuple[str, ...] | None = ()  # empty is every linear layer; None trains all weights
    new_tokens: int = 0
    samples: int = 2  # per prompt
    checkpointing: bool = False
    in_4bit: bool = False
    function_reward: bool = False  # in place of a reward model, and with rmkit's default sampling
    free_gib: int | None = None  # the rest of the card's memory is held, to imitate a small card
    answer_lengths: LogNormal | None = None  # answers are made to stop at these lengths

    @property
    def model(self) -> str:
        """The name of the model that trains or scores."""
        return self.reward_model if self.command in ("train-rm", "score") else self.shape

    @property
    def reward_model(self) -> str:
        return self.shape + REWARD_SUFFIX

    @property
    def models(self) -> list[str]:
        return [self.model, self.reward_model] if self.new_tokens and not self.function_reward else [self.model]

    @property
    def variants(self) -> list[str]:
        """rmkit's other entries. fp8 pays where wide frozen matrices take most of the time."""
        if self.function_reward:
            return []
        has_frozen_weights = self.lora_targets is not None and not self.in_4bit and self.command != "score"
        return ["rmkit-fp8"] if has_frozen_weights and self.shape in ("llama-1b", "qwen3-4b") else []

    def flags(self, folder: Path, data: Path, batch: int, steps: int) -> list[str]:
        """The job as rmkit's command line, without --out."""
        words = [self.command, "--model", str(folder / self.model), "--data", str(data), "--max-length", "8192"]
        if self.command == "score":
            return words
        words += ["--batch-size", str(batch), "--max-steps", str(steps), "--eval-share", "0", "--learning-rate", "3e-6"]
        if self.lora_targets is None:
            words.append("--no-lora")
        elif self.lora_targets:
            words += ["--lora-target-modules", ",".join(self.lora_targets)]
        if self.function_reward:
            words += ["--reward-model", f"{Path(__file__).with_name('workload.py')}:checksum"]
        elif self.new_tokens:
            words += ["--reward-model", str(folder / self.reward_model), "--temperature", "0.7"]
        if self.new_tokens:
            words += [
                "--max-new-tokens",
                str(self.new_tokens),
                "--num-generations",
                str(self.samples),
                "--no-preflight",
            ]
        if self.checkpointing:
            words.append("--gradient-checkpointing")
        if self.in_4bit:
            words += ["--load-in-4bit"] if self.free_gib else ["--load-in-4bit", "--max-batch-tokens", "8192"]
        return words


def _long_answers(title: str, shape: str, rows: int, new_tokens: int, samples: int = 8, **more: Any) -> Job:
    """GRPO where the yardstick is the card's bandwidth, and not a peer."""
    job = Job(f"{title}, {rows} × {new_tokens:,} tokens", "grpo", shape, "chat-prompts", rows // samples, **more)
    return replace(job, new_tokens=new_tokens, samples=samples, function_reward=True)


PEERS = ("trl", "trl-liger", "unsloth")
WITHOUT_LIGER = ("trl", "unsloth")  # Liger has no kernels for encoders, and refuses a Qwen3.5 classifier
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
TABLE = {
    "hybrid-rm": Job("Qwen3.5-2B reward model", "train-rm", "qwen3.5-2b", "chat", 16, WITHOUT_LIGER, (4, 8, 16)),
    "encoder-rm": Job("ModernBERT-large reward model", "train-rm", "modernbert", "chat", 64, WITHOUT_LIGER),
    "gemma-dpo": Job("Gemma-3-1B DPO", "dpo", "gemma3-1b", "chat", 32, PEERS),
    "moe-dpo": Job(
        "Qwen3-MoE DPO, 6 layers", "dpo", "qwen3-moe", "chat", 32, PEERS, (4, 8, 16, 32), lora_targets=ATTENTION
    ),
    "llama-dpo": Job("Llama-1B DPO", "dpo", "llama-1b", "chat", 64, PEERS),
    "llama-rm-full": Job(
        "Llama-1B reward model, all weights", "train-rm", "llama-1b", "chat", 64, PEERS, (4, 8, 16, 32),
        lora_targets=None,
    ),
    "reasoning-dpo": Job(
        "Qwen3-4B DPO, long reasoning", "dpo", "qwen3-4b", "reasoning", 8, PEERS[1:], (1, 2, 4), checkpointing=True
    ),
    "online": Job(
        "Llama-1B online DPO", "online-dpo", "llama-1b", "tldr-prompts", 256, ("trl-static", "unsloth"),
        (32, 64, 128, 256), new_tokens=53,
    ),
    "grpo": Job(
        "Llama-1B GRPO, groups of 8", "grpo", "llama-1b", "tldr-prompts", 32, PEERS, (32, 64, 128, 256),
        new_tokens=53, samples=8,
    ),
    "gemma-online": Job("Gemma-3-1B online DPO", "online-dpo", "gemma3-1b", "chat-prompts", 32, new_tokens=128),
    "long-hybrid": _long_answers("Qwen3.5-2B GRPO", "qwen3.5-2b", 64, 256),
    "long-gemma": _long_answers("Gemma-3-1B GRPO", "gemma3-1b", 64, 2048),
    "long-llama": _long_answers("Llama-1B GRPO", "llama-1b", 16, 4096),
    "long-small": _long_answers("Qwen3-0.6B GRPO", "qwen3-0.6b", 128, 2048),
    "long-4b": _long_answers("Qwen3-4B GRPO", "qwen3-4b", 128, 1024),
    "long-moe": _long_answers("Qwen3-MoE GRPO, 6 layers", "qwen3-moe", 64, 1024, lora_targets=ATTENTION),
    "long-ragged": _long_answers(
        "Qwen3-0.6B GRPO, ragged", "qwen3-0.6b", 128, 8192, answer_lengths=LogNormal(1000, 0.8, 8192)
    ),
    "24gb": _long_answers("Qwen3-4B GRPO in 24 GiB", "qwen3-4b", 32, 1024, free_gib=24),
    "24gb-long": _long_answers("Qwen3-4B GRPO in 24 GiB", "qwen3-4b", 8, 8192, free_gib=24),
    "16gb-4bit": _long_answers("Llama-8B GRPO in 4 bits and 16 GiB", "llama-8b", 8, 4096, free_gib=16, in_4bit=True),
}  # fmt: skip
JOBS = TABLE | {
    "wide-small": _long_answers("Qwen3-0.6B GRPO", "qwen3-0.6b", 256, 1024, samples=2),
    "wide-4b": _long_answers("Qwen3-4B GRPO", "qwen3-4b", 256, 1024, samples=2),
    "tldr-rm": Job("Llama-1B reward model, TL;DR", "train-rm", "llama-1b", "tldr", 64, PEERS, (8, 16, 32)),
    "tldr-dpo": Job("Llama-1B DPO, TL;DR", "dpo", "llama-1b", "tldr", 64, PEERS, (8, 16, 32)),
    "score": Job("Llama-1B scoring, TL;DR", "score", "llama-1b", "tldr", 512, ("transformers",), (16, 64, 128)),
    "online-4bit": Job(
        "Llama-1B online DPO, 4-bit", "online-dpo", "llama-1b", "tldr-prompts", 32, ("unsloth",), (8, 16, 32),
        new_tokens=53, checkpointing=True, in_4bit=True,
    ),
    "gemma2-dpo": Job("Gemma-2-2B DPO", "dpo", "gemma2-2b", "chat", 32, PEERS),
    "olmo-dpo": Job("OLMo-2-1B DPO", "dpo", "olmo2-1b", "chat", 32, PEERS),
    "phi-dpo": Job("Phi-3-mini DPO", "dpo", "phi3-mini", "chat", 32, PEERS),
    "bert-rm": Job("BERT-large reward model", "train-rm", "bert", "chat", 64, WITHOUT_LIGER),
}  # fmt: skip


@contextmanager
def _weights_given_up() -> Iterator[None]:
    """Leave the card's memory to the contestant whose turn it is. The matrices are random, so they are drawn again."""
    import torch

    gc.unfreeze()  # rmkit's loop freezes the heap, which hides it from `get_objects`
    gc.collect()
    weights = [
        found
        for found in gc.get_objects()
        if type(found) is torch.nn.Parameter
        and found.is_floating_point()
        and found.untyped_storage().resizable()
        and found.untyped_storage().nbytes() > LARGE_BYTES
    ]
    sizes = [weight.untyped_storage().nbytes() for weight in weights]
    for weight in weights:
        weight.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    gc.freeze()  # for every contestant alike
    yield
    for weight, size in zip(weights, sizes, strict=True):
        if not weight.untyped_storage().nbytes():  # several may share one
            weight.untyped_storage().resize_(size)
        weight.data.normal_(std=INITIAL_STD)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


@dataclass(frozen=True)
class Entry:
    """One contestant on one job, as `steps.py` starts it."""

    contestant: str
    job: Job
    folder: Path
    rows: int
    profile: bool

    @classmethod
    def from_command_line(cls) -> "Entry":
        parser = argparse.ArgumentParser()
        parser.add_argument("contestant")
        parser.add_argument("job", choices=JOBS)
        parser.add_argument("folder", type=Path)
        parser.add_argument("rows", type=int)
        parser.add_argument("--profile", action="store_true")
        given = parser.parse_args()
        return cls(given.contestant, JOBS[given.job], given.folder, given.rows, given.profile)

    @property
    def data(self) -> Path:
        return self.folder / f"{self.job.data}-{self.rows}.jsonl"

    def wait_for_turn(self) -> None:
        """Contestants load and compile side by side; then each gets the card alone."""
        with _weights_given_up():
            print(READY, flush=True)
            sys.stdin.readline()

    def report(self, **figures: object) -> None:
        """Hand the result to `steps.py`."""
        print("\n" + RESULT + json.dumps(figures), flush=True)
