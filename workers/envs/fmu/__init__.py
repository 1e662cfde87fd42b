"""A co-simulation FMU as a Gymnasium env. Only `instance.py` and `model.py` import FMPy."""
