"""Measure what `train-rm --harden` cures and what it costs. docs/studies.md has the results.

    python studies/hardening.py DATA results.jsonl --split validation --sets ukp --strengths 0 0.4 1 2.67 --seeds 4
    python studies/hardening.py DATA results.jsonl --samples samples.jsonl

DATA holds ukp/{train,validation,test}.jsonl and eviconv/{train,test}.jsonl.gz. With the samples that
studies/padding_policy.py writes, each reward for ukp also selects among them.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from training_pool import Job, run_all, trained

import rmkit

SETTINGS = {"lora": False, "learning_rate": 8e-5, "max_steps": 500, "warmup_steps": 0.1, "max_length": 256}
PROBING = {"probe_samples": 300, "search_samples": 300}
BEST_OF = (1, 4, 16, 64)


def data_options(data: Path, name: str, split: str) -> dict[str, Any]:
    """eviconv has no validation split, so a fifth of its training topics serves as one."""
    if name == "ukp":
        return {"data": data / "ukp/train.jsonl", "eval_data": data / f"ukp/{split}.jsonl"}
    if split == "validation":
        return {"data": data / "eviconv/train.jsonl.gz", "eval_share": 0.2}
    return {"data": data / "eviconv/train.jsonl.gz", "eval_data": data / "eviconv/test.jsonl.gz"}


def repeated_words(text: str) -> int:
    """The words that end a run of three which the text already had."""
    words = re.findall(r"\w+", text.lower())
    trigrams = Counter(zip(words, words[1:], words[2:], strict=False))
    return sum(count - 1 for count in trigrams.values())


def best_of(scores: np.ndarray, values: np.ndarray, n: int) -> float:
    """The expected value of the highest-scoring of n samples, over every choice of n."""
    chance_to_win = special.comb(np.arange(len(scores)), n - 1) / special.comb(len(scores), n)
    return float(chance_to_win @ values[np.argsort(scores)])


def padding_when_selected(model: Path, samples: Path, compute: Job) -> dict[str, float]:
    """Words, and repeated words, in the answers that the reward picks. At one n, every reward has the same KL."""
    table = pd.read_json(samples, lines=True)
    table["score"] = rmkit.Scorer(model, **compute)(list(table["prompt"]), list(table["completion"]))
    table["words"] = [len(re.findall(r"\w+", text)) for text in table["completion"]]
    table["repeated"] = table["completion"].map(repeated_words)
    counts = {}
    for name, n in itertools.product(("words", "repeated"), BEST_OF):
        picks = [best_of(group["score"].to_numpy(), group[name].to_numpy(), n) for _, group in table.groupby("prompt")]
        counts[f"best_of_{n}/{name}"] = float(np.mean(picks))
    return counts


def measure(job: Job) -> Job:
    """Train and evaluate one model."""
    options = SETTINGS | PROBING | data_options(Path(job["data"]), job["set"], job["split"])
    if job["strength"]:
        options |= {"harden": True, "harden_strength": job["strength"]}
    with trained(model=job["model"], seed=job["seed"], **job["compute"], **options) as run:
        metrics = dict(run.metrics)
        if job["samples"] and job["set"] == "ukp":
            metrics |= padding_when_selected(run.path, Path(job["samples"]), job["compute"])
    return {**job, "verdict": run.summary["verdict"], **metrics}


def print_means(results: Path) -> None:
    """The mean over seeds at each strength."""
    table = pd.DataFrame(map(json.loads, results.read_text().splitlines()))
    wanted = table.filter(regex=r"^(accuracy|longer_wins|gain_over_length_low|(flip|probe|best_of_\d+)/.*)$")
    wanted = wanted.drop(columns=wanted.filter(regex=r"/.*_(low|high)$").columns)
    print(wanted.groupby([table[key] for key in ("model", "set", "split", "strength")]).mean().T.round(3).to_string())


def main() -> None:
    """Run every strength on every set, with every seed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("results", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sets", nargs="+", default=["ukp", "eviconv"])
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--strengths", nargs="+", type=float, default=[0, 1], help="0 is the plain model")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--samples")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--processes", type=int, default=1)
    given = parser.parse_args()
    shared = {name: getattr(given, name) for name in ("data", "model", "split", "samples")}
    shared["compute"] = {"engine": "stock", "dtype": given.dtype}
    jobs = [
        shared | {"set": name, "strength": strength, "seed": seed}
        for name, strength, seed in itertools.product(given.sets, given.strengths, given.seeds)
    ]
    run_all(measure, jobs, given.results, given.processes)
    print_means(given.results)


if __name__ == "__main__":
    main()
