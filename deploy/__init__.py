"""What Compose, Kubernetes, Slurm and Ray need to start a fleet. Nothing here starts one."""
