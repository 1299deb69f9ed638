"""Fetching and unpacking the built-in datasets."""
