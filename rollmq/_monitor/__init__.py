"""Watching a run: the dashboard, plots, TensorBoard and Prometheus."""
