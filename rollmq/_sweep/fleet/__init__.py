"""One fleet for all the trials of a sweep."""
