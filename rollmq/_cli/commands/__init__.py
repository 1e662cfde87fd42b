"""What each command does. `app.py` declares their arguments."""
