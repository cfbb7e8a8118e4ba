"""Rendering only: curves, tables with intervals, and self-contained HTML pages."""

from purenet.report._comparison import Interval, Row, Trial, comparison_page, table_html, table_text
from purenet.report._plots import contact_sheet
from purenet.report._run_page import NO_ANSWER, Answers, curves_png, result_html, run_page
