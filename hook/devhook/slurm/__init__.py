"""All that devhook knows of Slurm: what a job was allocated, how to tell it things, and draining."""
