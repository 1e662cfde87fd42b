"""Helpers that tests share. pytest puts `tests` on the path, so they are imported as `support.NAME`."""
