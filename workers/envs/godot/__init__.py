"""A game made for Godot RL Agents as a batched simulator. Only `game.py` does I/O."""
