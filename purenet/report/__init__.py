"""Rendering only: curves, tables with intervals, and self-contained HTML pages."""

from purenet.report._classes import NO_ANSWER, Answers
from purenet.report._comparison import Trial, comparison_page
from purenet.report._history import curves_png
from purenet.report._page import run_page
from purenet.report._sheets import contact_sheet
from purenet.report._table import Interval, Row, table_text
