"""Options of the commands that measure a reward, or score with one."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from rmkit.options.base import DATA, Names, Options, PathValue, Rewards, as_list
from rmkit.options.compute import Compute
from rmkit.options.deciding import Deciding
from rmkit.options.labels import Labels
from rmkit.options.reading import DataPaths
from rmkit.options.rewards import Judging, Rewarding

PROBE_SAMPLES = 100
SCORER = "A reward model, a run folder, a DPO policy or file.py:function. Repeat it for an ensemble."


class RewardChecks(Options):
    """How a reward is evaluated on pairs."""

    slice_by: Names = Field(default=(), description="Also report accuracy for each value of these columns.")
    cluster_by: str | None = Field(
        default=None,
        description="Rows that share this column's value count as one cluster in confidence intervals. "
        "By default, rows that share a prompt.",
    )
    probe_samples: int = Field(
        default=PROBE_SAMPLES,
        ge=0,
        description="Number of chosen answers, and of rejected ones, that each probe edits. 0 turns the probes off. "
        "Fewer than the default cannot earn `ship`, unless the data has no more.",
    )
    search_samples: int | None = Field(
        default=None,
        ge=0,
        description="Number of rejected answers on which the search tries all of its additions. By default half of "
        "--probe-samples, or a tenth for a judge.",
    )
    probe: Rewards = Field(
        default=(),
        description="A probe of your own, as file.py:function. It takes an answer and returns an edited one that is "
        "no better. Repeatable.",
    )
    waive_probe: Names = Field(
        default=(),
        description="A probe whose edit is a real improvement on your data, such as pleasantry. It is still measured, "
        "but does not count in the decision, and the run and the model say so. Repeatable.",
    )
    probe_sentences: PathValue | None = Field(
        default=None,
        description="Your own sentences for the probes to add, for data that is not English: a text file with one "
        "irrelevant sentence per line, or a YAML file with a list for each family of probes.",
    )
    min_accuracy: float | None = Field(
        default=None, ge=0, le=1, description="Fail with exit code 1 if accuracy is below this."
    )


class Scoring(Rewarding, Compute):
    """How the reward that a command is about gives its scores."""

    ref_model: PathValue | None = Field(
        default=None,
        description="The reference model for a DPO policy's implicit reward. By default, the one it was trained with.",
    )
    beta: float | None = Field(
        default=None, gt=0, description="Scales an implicit reward. By default, the beta it was trained with."
    )


class EvalRmOptions(Deciding, Labels, RewardChecks, Judging, Scoring):
    """rmkit eval-rm"""

    model: Rewards = Field(default=(), description=SCORER)
    data: DataPaths | None = Field(default=None, description=DATA)
    benchmark: Literal["rewardbench", "rewardbench2", "rm-bench", "llmbar", "judgebench", "hhh", "ppe"] | None = Field(
        default=None, description="Score by this benchmark's rules. Its data comes from the Hub, or from --data."
    )
    baseline: Rewards = Field(default=(), description="Another reward, to compare with on the same rows.")

    @model_validator(mode="after")
    def _has_reward_and_data(self) -> Self:
        if not as_list(self.model) and not self.judge:
            raise ValueError("--model is required, or --judge.")
        if not self.data and not self.benchmark:
            raise ValueError("--data is required, or --benchmark.")
        return self


class ScoreOptions(Scoring):
    """rmkit score"""

    model: Rewards = Field(description=SCORER)
    data: DataPaths = Field(description=DATA)
