"""Model selection, one rule per file. A rule is a pure function of records."""

from oodbench.core.registry import import_all
from oodbench.results.recipes import RuleSettings
from oodbench.results.rules.base import RULES, Candidate, Rule, best_of_each_run, candidates, held_out, rule, select

__all__ = ["RULES", "Candidate", "Rule", "RuleSettings", "best_of_each_run", "candidates", "held_out", "rule", "select"]

import_all(__name__, __path__)
