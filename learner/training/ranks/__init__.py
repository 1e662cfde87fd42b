"""The learner's several processes under torchrun."""
