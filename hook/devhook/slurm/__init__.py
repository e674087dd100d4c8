"""Keep jobs off a Slurm node that has a faulty device."""
