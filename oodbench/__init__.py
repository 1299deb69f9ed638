"""A domain-generalization benchmark. Importing this package loads nothing heavy."""

__version__ = "0.2.0"
