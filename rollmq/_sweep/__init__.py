"""`rollmq sweep`: a search over the settings of training runs."""
