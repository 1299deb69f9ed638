"""Denoisers, fitting and sampling. Only `settings` may be imported without torch."""
