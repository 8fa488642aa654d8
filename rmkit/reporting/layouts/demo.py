"""The page of `demo`, whose last stage is online DPO."""

from rmkit.reporting.figures.policy import before_and_after_charts
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.layouts.online_dpo import HEADLINES
from rmkit.reporting.row_kinds.compared import BEFORE_AND_AFTER
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.examples import examples
from rmkit.reporting.sections.headline_tiles import headline_tiles
from rmkit.reporting.sections.stages import stages

LAYOUT = PageLayout(
    row_kind=BEFORE_AND_AFTER,
    headlines=HEADLINES,
    sections=[
        stages,
        headline_tiles,
        charts(before_and_after_charts),
        examples,
        about,
    ],
)
