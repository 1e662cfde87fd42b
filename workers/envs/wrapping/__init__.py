"""Changes to an env that need no edit of its code: wrappers, dropped keys and stacked frames."""
