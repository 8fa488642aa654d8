"""How far rounding the inputs of a real model's linear layers moves its log-probs, in fp8 and in bf16. Needs no GPU.

python fp8_noise.py MODEL PAIRS [ROWS]     PAIRS is JSONL with a prompt and a chosen answer

A policy and its reference share their weights' rounding, but not their inputs', so this noise enters each log-ratio.
"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from rmkit_kernels.fp8 import quantise_reference

Rounding = Callable[[Tensor], Tensor]

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
count = int(sys.argv[3]) if len(sys.argv) > 3 else 8
rows = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()[:count]]


def to_fp8(x: Tensor) -> Tensor:
    values, scales = quantise_reference(x[0])
    return (values.float() * scales)[None]


def to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def round_input(roundings: tuple[Rounding, Rounding], fork: int, _: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
    parts = inputs[0].tensor_split([fork], 1)
    return (torch.cat([rounded(part) for rounded, part in zip(roundings, parts, strict=True)], 1),)


@torch.no_grad()
def answer_logps(of_prompt: Rounding, of_answer: Rounding) -> Tensor:
    """The log-prob of every answer token, with the input of each linear layer but the head rounded."""
    logps = []
    for row in rows:
        prompt, answer = tokenizer([row["prompt"], row["chosen"]], add_special_tokens=False).input_ids
        hook = partial(round_input, (of_prompt, of_answer), len(prompt) - 1)  # its last token predicts the answer
        with ExitStack() as hooks:
            for module in model.base_model.modules():
                if isinstance(module, torch.nn.Linear):
                    hooks.enter_context(module.register_forward_pre_hook(hook))
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        logps.append(-F.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    return torch.cat(logps)


exact = answer_logps(torch.clone, torch.clone)
cases = {"fp8": (to_fp8, to_fp8), "fp8 on the prompt alone": (to_fp8, to_bf16), "bf16": (to_bf16, to_bf16)}
for name, roundings in cases.items():
    noise = (answer_logps(*roundings) - exact).square().mean().sqrt()
    print(f"{name}: {noise:.3f} nats per token (root mean square over {len(exact)} tokens)")
