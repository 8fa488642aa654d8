"""Compare learning rates for train-rm on several data sets, sizes and models. docs/studies.md has the results.

    python studies/learning_rate.py DATA results.jsonl

DATA holds politeness/pairs.json, eviconv/train.jsonl.gz and ukp/{train,validation}.jsonl. No test split is read.
Each run is one epoch from one seed. A second seed moves single figures by up to 14 points.
"""

from __future__ import annotations

import argparse
import gzip
import itertools
import json
import random
from pathlib import Path
from typing import Any

import pandas as pd
from training_pool import Job, run_all, trained

MODELS = ("EleutherAI/pythia-14m", "sentence-transformers/all-MiniLM-L6-v2")
SETS = ("politeness:200", "politeness:800", "eviconv:500", "eviconv:2000", "ukp:1000")  # with the pairs to train on
RATES = (("lora", 1e-4), ("lora", 5e-4), ("full", 1e-5), ("full", 5e-5), ("lora", 1e-3))
COMPUTE = {"engine": "stock", "dtype": "fp32"}
Rows = list[dict[str, Any]]


def _read(path: Path) -> Rows:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in content.splitlines()]


def train_and_validation(data: Path, name: str) -> tuple[Rows, Rows]:
    """The two share no prompt."""
    if name == "politeness":
        rows = json.loads((data / "politeness/pairs.json").read_text("utf-8"))
        return rows[300:], rows[:300]
    if name == "ukp":
        return _read(data / "ukp/train.jsonl"), _read(data / "ukp/validation.jsonl")
    rows = _read(data / "eviconv/train.jsonl.gz")
    held_out = sorted({row["prompt"] for row in rows})[::5]
    return [row for row in rows if row["prompt"] not in held_out], [row for row in rows if row["prompt"] in held_out]


def measure(job: Job) -> Job:
    """Train one model, with default options but for the learning rate."""
    name, size = job["set"].split(":")
    train, validation = train_and_validation(Path(job["data"]), name)
    options = {"lora": job["weights"] == "lora", "learning_rate": job["rate"], "max_length": 256, "probe_samples": 0}
    rows = random.Random(job["seed"]).sample(train, int(size))
    with trained(model=job["model"], data=rows, eval_data=validation, seed=job["seed"], **COMPUTE, **options) as run:
        return {**job, "accuracy": run.metrics["accuracy"], "log_loss": run.metrics["log_loss"]}


def main() -> None:
    """Run the grid, and print the mean accuracy over seeds."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("results", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--processes", type=int, default=1)
    given = parser.parse_args()
    jobs = [
        {"data": given.data, "seed": seed, "model": model, "set": name, "weights": weights, "rate": rate}
        for seed, model, name, (weights, rate) in itertools.product(given.seeds, given.models, given.sets, RATES)
    ]
    run_all(measure, jobs, given.results, given.processes)
    table = pd.read_json(given.results, lines=True, precise_float=True)
    print(table.pivot_table("accuracy", ["model", "set"], ["weights", "rate"]).round(3).to_string())


if __name__ == "__main__":
    main()
