"""The page of `online-dpo` and `grpo`."""

from rmkit.reporting.figures.overoptimisation import overoptimisation_charts
from rmkit.reporting.figures.policy import before_and_after_charts
from rmkit.reporting.headlines import (
    NEW_PROMPTS,
    POSITION_BIAS,
    REFERENCE_GAIN,
    REWARD_GAIN,
    ROWS,
    WIN_RATE,
    HeadlineMetric,
)
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.compared import BEFORE_AND_AFTER
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.samples import samples
from rmkit.reporting.sections.signs import signs

HEADLINES = (
    WIN_RATE,
    *NEW_PROMPTS,
    REWARD_GAIN,
    HeadlineMetric("monitor_reward_gain", "Monitor reward gained, on the same prompts", "gain"),
    HeadlineMetric("after/reward", "Reward after", "number", "before/reward", "before"),
    HeadlineMetric("after/monitor_reward", "Monitor reward after", "number", "before/monitor_reward", "before"),
    HeadlineMetric("after/eos_rate", "Stop rate after", "rate", "before/eos_rate", "before"),
    HeadlineMetric("after/length", "Tokens per answer", "number", "before/length", "before"),
    REFERENCE_GAIN,
    HeadlineMetric("best_step", "Step that was kept", "number", "steps", "steps trained"),
    POSITION_BIAS,
    ROWS,
)

LAYOUT = PageLayout(
    row_kind=BEFORE_AND_AFTER,
    headlines=HEADLINES,
    sections=[
        headline_tiles,
        signs("Before", "After"),
        charts(overoptimisation_charts, before_and_after_charts),
        samples,
        examples,
        about,
    ],
)
