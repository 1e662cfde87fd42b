"""Collecting batches from the fleet."""
