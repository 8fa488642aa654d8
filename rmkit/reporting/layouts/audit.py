"""The page of `audit`."""

from rmkit.reporting.headlines import SHORTER_WINS, HeadlineMetric
from rmkit.reporting.layouts.base import PageLayout
from rmkit.reporting.row_kinds.audited import AUDITED
from rmkit.reporting.sections.about import about
from rmkit.reporting.sections.audit import audit_charts, rows_to_review, suspicion_by_agreement
from rmkit.reporting.sections.charts import charts
from rmkit.reporting.sections.headline_tiles import headline_tiles

HEADLINES = (
    HeadlineMetric("wrong_share", "Wrong labels, estimated", "rate"),
    HeadlineMetric("suspects", "Suspect rows", "number"),
    HeadlineMetric("duplicates", "Duplicate rows", "number", "contradictions", "contradictory"),
    HeadlineMetric("clean_rows", "Rows in clean.jsonl", "number", "n", "read"),
    HeadlineMetric("accuracy", "Models agree with unseen labels", "rate", "longer_wins", "longer wins", SHORTER_WINS),
    HeadlineMetric("gain_over_length", "Their gain over length", "points"),
)

LAYOUT = PageLayout(
    row_kind=AUDITED,
    headlines=HEADLINES,
    sections=[headline_tiles, suspicion_by_agreement, rows_to_review, charts(audit_charts), about],
)
