"""What the learner does about envs that fail, and workers that die or grow."""
