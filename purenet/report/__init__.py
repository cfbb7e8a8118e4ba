"""How runs are shown: curves, the means of a grid, and self-contained HTML pages."""

from purenet.report._comparison import Interval, Member, Row, Sweep, comparison_page, plain_settings
from purenet.report._plots import contact_sheet, panels
from purenet.report._run_page import NO_ANSWER, Answers, result_html, run_page
