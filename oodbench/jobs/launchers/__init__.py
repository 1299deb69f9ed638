"""Running a plan on this machine or on SLURM."""
