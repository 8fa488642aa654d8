"""Read a benchmark's rows, from the Hub or from --data."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from rmkit.data.example import BadRow, Example, digest
from rmkit.data.inputs import note_data, source
from rmkit.data.reader import Source, Tally
from rmkit.data.subset import all_rows
from rmkit.errors import InputError
from rmkit.evaluation.reward import ppe
from rmkit.evaluation.reward.benchmarks import Benchmark
from rmkit.options.reward_checks import EvalRmOptions
from rmkit.results.folder import RunFolder


def read_benchmark(benchmark: Benchmark, options: EvalRmOptions, run: RunFolder) -> list[Example]:
    """Every published row counts, even one whose two sides are the same."""
    if benchmark.name == "ppe":
        return _read_ppe(options, run)
    from_hub = not options.data
    split = options.dataset_split
    if from_hub and not split:
        split = benchmark.split
    every_example, tally = source(
        options,
        options.data or benchmark.dataset,
        "pairs",
        split=split,
        default_split=benchmark.split,
        keep_identical=True,
        limit=None,  # it applies to the benchmark's own subsets, below
    ).load()

    examples = every_example
    if from_hub:
        examples = [example for example in examples if example.subset.startswith(benchmark.hub_subset_prefix)]
    examples = examples[: options.limit]
    tally.read -= len(every_example) - len(examples)
    benchmark.check_sections(examples)
    note_data(run, tally)
    return examples


def _ppe_sources(options: EvalRmOptions) -> dict[str, Source]:
    """By section, where the source says which. On the Hub, --limit applies to each set."""
    if options.data:
        return {"": source(options, options.data, "pairs")}
    sources = {name: source(options, dataset, "pairs", split="train") for name, dataset in ppe.CORRECTNESS.items()}
    return sources | {ppe.HUMAN: source(options, ppe.HUMAN_DATASET, "pairs", split="test")}


def _read_ppe(options: EvalRmOptions, run: RunFolder) -> list[Example]:
    """Its rows have a layout of their own, with a column for each response."""
    sources = _ppe_sources(options)
    tally = Tally(" + ".join(part.name for part in sources.values()), "PPE")
    examples = []
    occurrences: Counter[str] = Counter()
    for section, part in sources.items():
        for row in all_rows(part):
            tally.read += 1
            try:
                example = ppe.read_row(row.fields or {})
            except BadRow as error:
                if not options.skip_bad_rows:
                    raise InputError(f"{row.where}: {error}. Fix the row, or pass --skip-bad-rows.") from None
                tally.drop("bad-row", f"{row.where}: {error}")
                continue
            if example.ratings is None and not any(example.ranks):
                tally.drop("tie", row.where)
                continue
            content = digest([example.prompt, example.responses])
            example.example_id = f"{content}-{occurrences[content]}"
            occurrences[content] += 1
            examples.append(replace(example, where=row.where, subset=section or example.subset))
    tally.check(options.max_drop_share)
    note_data(run, tally)
    return examples
