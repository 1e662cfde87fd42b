"""A run's tasks: their schedule, changes by hand, and adapting a policy to them."""
