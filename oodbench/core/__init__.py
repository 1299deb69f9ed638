"""What every layer shares: errors, settings, registries, hashing and whole-file writes."""
