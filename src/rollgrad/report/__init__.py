"""One self-contained HTML page about one run or many. It reads their logs, and loads no model and no user's code."""

from rollgrad.report.page import write_report

__all__ = ["write_report"]
