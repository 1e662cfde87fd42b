"""Weights & Biases and MLflow. Each library runs in a process of its own, where it cannot disturb the training."""
