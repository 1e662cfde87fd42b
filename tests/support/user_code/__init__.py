"""Policies and algorithms as a user would write them."""
