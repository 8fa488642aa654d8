"""The page of `compare`."""

from rmkit.reporting.figures.policy import baseline_charts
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
from rmkit.reporting.row_kinds.compared import AGAINST_BASELINE
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.signs import signs

HEADLINES = (
    WIN_RATE,
    *NEW_PROMPTS,
    REWARD_GAIN,
    HeadlineMetric("model/eos_rate", "Stop rate", "rate", "baseline/eos_rate", "baseline"),
    HeadlineMetric("model/length", "Tokens per answer", "number", "baseline/length", "baseline"),
    REFERENCE_GAIN,
    POSITION_BIAS,
    ROWS,
)

LAYOUT = PageLayout(
    row_kind=AGAINST_BASELINE,
    headlines=HEADLINES,
    sections=[
        headline_tiles,
        signs("Baseline", "Model"),
        charts(baseline_charts),
        examples,
        about,
    ],
)
