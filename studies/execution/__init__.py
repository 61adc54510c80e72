"""Tasks, the study directory, and the local and Slurm runners."""
