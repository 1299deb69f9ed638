"""Training one classifier. Only `spec` may be imported without torch."""
