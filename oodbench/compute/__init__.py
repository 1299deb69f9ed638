"""The machine at work: devices, precision, snapshots, interruption and CUDA graphs."""
