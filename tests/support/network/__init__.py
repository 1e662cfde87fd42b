"""Several machines on one, as network namespaces."""
