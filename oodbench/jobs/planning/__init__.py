"""From a sweep's keys to its graph of jobs."""
