"""Small envs with known answers and chosen faults."""
