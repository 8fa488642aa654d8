"""A GRPO step on episodes with tools, beside TRL's, and beside rmkit's own on as many sampled tokens in one turn.

python episodes.py DIR [--contestants rmkit one-turn trl] [--tiny]

Each episode has 4 turns of 100 tokens, 1,500 tokens of schemas, and tools that take 0.05 to 2 s.

Random weights call no tool. So a few embedding and head weights are set, which make each token choose the next from
a fixed set: some random words, a call with a random argument, and the end of the turn. Neither trainer is patched.
The tools are async, since TRL would run sync ones one after another.
"""

import argparse
import asyncio
import gc
import itertools
import json
import statistics
import string
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen3_chat_template
from workload import TINY_SIZES, checksum

import rmkit

QWEN3_1_7B = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8}
TURNS = 4
SAMPLES = 8
CHOICES = 64  # for each random word
TOOL_SECONDS = np.linspace(0.05, 2.0, CHOICES)
WORDS = [" " + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4)][:32000]
CALL = ['\n{"name": "look_up", "arguments": {"key": "', '"}}\n']
CHAIN_EMBEDDING = 1000.0  # outweighs all that the layers add
CHAIN_LOGIT = 30.0


def words(count: int, seed: int) -> str:
    return "".join(np.random.default_rng(seed).choice(WORDS, count))


def make_tokenizer() -> Any:
    """Bytes, and a token for each word and each half of the call."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    whole = [as_bytes.pre_tokenize_str(text)[0][0] for text in [*WORDS, *CALL, "\n\n", "user", "assistant"]]
    vocabulary = {token: index for index, token in enumerate([*sorted(as_bytes.alphabet()), *whole])}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=qwen3_chat_template
    )


class Workload:
    """The model, the prompts and the tool."""

    def __init__(self, folder: Path, tiny: bool) -> None:
        self.tiny = tiny
        self.prompts, self.turn_tokens, self.result_tokens = (2, 8, 5) if tiny else (16, 100, 100)
        schema_tokens = 200 if tiny else 1500
        self.path = folder / "qwen3-1.7b-calling"
        self.tokenizer = make_tokenizer()
        self.wait_scale = 0.01 if tiny else 1.0
        self.slowest: list[float] = []  # for each step, the longest that an episode waited for its tools
        self.waited: list[float] = []  # and how long all of them did

        async def look_up(key: str) -> str:
            await asyncio.sleep(self.seconds_for(key))
            return words(self.result_tokens, WORDS.index(key))

        look_up.__doc__ = "Looks up.\n\nArgs:\n    key: What."
        bare = len(self.tokenizer.encode(json.dumps(get_json_schema(look_up))))
        look_up.__doc__ += words(max(schema_tokens - bare, 0), 0)
        self.tool = look_up
        if not self.path.exists():
            self._write_model()

    def seconds_for(self, key: str) -> float:
        return float(TOOL_SECONDS[WORDS.index(key) % CHOICES]) * self.wait_scale

    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": [{"role": "user", "content": words(100, row)}]} for row in range(1, self.prompts + 1)]

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **_: object) -> list[float]:
        """It also checks that every episode took all of its turns."""
        calls = [[call for turn in episode for call in turn.get("tool_calls", ())] for episode in completions]
        assert {len(own) for own in calls} == {TURNS}, completions[0]
        waits = [sum(self.seconds_for(call["function"]["arguments"]["key"]) for call in own[:-1]) for own in calls]
        self.slowest.append(max(waits))
        self.waited.append(sum(waits))
        return checksum(completion_ids)

    def _chains(self) -> list[list[list[int]]]:
        """The tokens that may stand at each place: of a turn, and of the long answer that follows an empty <think>."""
        places = iter(np.arange(256, 256 + len(WORDS) // CHOICES * CHOICES).reshape(-1, CHOICES).tolist())
        opening, closing = ([256 + len(WORDS) + half] for half in range(2))
        token = self.tokenizer.encode
        call = [token("<tool_call>"), opening, next(places), closing, token("</tool_call>"), token("<|im_end|>")]
        turn = [token("\n"), *itertools.islice(places, self.turn_tokens - len(call)), *call]
        return [turn, [token("\n\n"), *itertools.islice(places, TURNS * self.turn_tokens - 1), call[-1]]]

    def _write_model(self) -> None:
        sizes = TINY_SIZES | {"hidden_size": 64, "vocab_size": len(self.tokenizer)} if self.tiny else QWEN3_1_7B
        ends = {"eos_token_id": self.tokenizer.eos_token_id, "pad_token_id": self.tokenizer.pad_token_id}
        config = transformers.Qwen3Config(**sizes, **ends, tie_word_embeddings=False)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        links = [link for chain in self._chains() for link in itertools.pairwise(chain)]
        for dimension, (tokens, following) in enumerate(links):
            model.model.embed_tokens.weight[tokens, dimension] = CHAIN_EMBEDDING
            model.lm_head.weight[following, dimension] = CHAIN_LOGIT / config.hidden_size**0.5
        model.save_pretrained(self.path)
        self.tokenizer.save_pretrained(self.path)


def time_rmkit(work: Workload, steps: int, one_turn: bool = False) -> dict[str, float]:
    """The median step after the first."""
    if one_turn:
        more = {"tools": [get_json_schema(work.tool)], "chat_template_kwargs": {"enable_thinking": False}}
        job: dict[str, Any] = {"data": [row | more for row in work.rows()], "reward_model": checksum}
    else:
        job = {"data": work.rows(), "reward_model": work.reward, "tools": [work.tool]}
        job["max_tool_calling_iterations"] = TURNS - 1
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        sizes = {"batch_size": work.prompts, "num_generations": SAMPLES, "max_steps": steps, "max_new_tokens": 1024}
        fixed = {"max_length": 8192, "eval_share": 0, "learning_rate": 3e-6, "preflight": False, "lora": True}
        rows = rmkit.grpo(model=work.path, out=out, **job, **sizes, **fixed).steps()[1:]
    names = [name for name in rows[0] if name.startswith("seconds") or name == "sampled_tokens"]
    figures = {name: statistics.median(row[name] for row in rows) for name in names}
    return figures if one_turn else figures | {"slowest_tools": statistics.median(work.slowest[-len(rows) :])}


def time_trl(work: Workload, steps: int, micro_batch: int) -> dict[str, float]:
    """Its fastest step, after a small one to warm up. It trains the same adapter, with no checkpointing."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for every length
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(work.path, dtype=dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    def train(prompts: int, steps: int, iterations: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            config = trl.GRPOConfig(
                folder,
                per_device_train_batch_size=micro_batch,
                gradient_accumulation_steps=prompts * SAMPLES // micro_batch,
                num_generations=SAMPLES,
                max_completion_length=1024,
                max_tool_calling_iterations=iterations,
                max_steps=steps,
                gradient_checkpointing=False,
                bf16=on_gpu,
                use_cpu=not on_gpu,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            reward = work.reward if iterations else checksum
            data = datasets.Dataset.from_list(work.rows())
            extras = {"processing_class": make_tokenizer(), "tools": [work.tool], "callbacks": [Clock()]}
            trl.GRPOTrainer(model, reward, config, data, **extras).train()

    train(1, 1, 0)
    times.clear()
    train(work.prompts, steps, TURNS - 1)
    return {"seconds": float(min(np.diff(times)[::2])), "all_tools": work.waited[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contestants", nargs="+", default=["rmkit", "one-turn", "trl"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--trl-steps", type=int, default=2)
    parser.add_argument("--trl-micro-batch", type=int, default=4)
    parser.add_argument("--tiny", action="store_true", help="A tiny model and short waits, to try the command out.")
    arguments = parser.parse_args()
    work = Workload(arguments.folder, arguments.tiny)
    results = {}
    for name in arguments.contestants:
        if name == "trl":
            results[name] = time_trl(work, arguments.trl_steps, arguments.trl_micro_batch)
        else:
            results[name] = time_rmkit(work, arguments.steps, one_turn=name == "one-turn")
        print("Result:", name, json.dumps(results[name]), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    if {"rmkit", "one-turn"} <= results.keys():
        floor = results["one-turn"]["seconds"] + results["rmkit"]["slowest_tools"]
        print(f"Result: {results['rmkit']['seconds'] / floor:.2f}x one turn plus the slowest episode's tools")
    if {"rmkit", "trl"} <= results.keys():
        print(f"Result: {results['trl']['seconds'] / results['rmkit']['seconds']:.1f}x as fast as TRL")


if __name__ == "__main__":
    main()
