"""Model selection: pure functions of records."""

from oodbench.selection.rules import RULES, Candidate, RuleName, RuleSettings, candidates, check_rule, select

__all__ = ["RULES", "Candidate", "RuleName", "RuleSettings", "candidates", "check_rule", "select"]
