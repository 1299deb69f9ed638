"""A selected model as files that need no oodbench."""
