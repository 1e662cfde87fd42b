"""Observation and action spaces as data, and their values as flat lists of arrays."""
