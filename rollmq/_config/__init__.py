"""From flags, keywords and files to checked settings."""
