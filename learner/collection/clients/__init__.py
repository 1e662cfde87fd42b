"""What the learner knows of external simulators: which steps it has had from each, and whose turn it is."""
