"""What the learner knows of its workers, and which of them runs which envs."""
