"""Tables, figures and the HTML report, from records alone. Nothing here imports torch."""

from oodbench.reports.report import Report

__all__ = ["Report"]
