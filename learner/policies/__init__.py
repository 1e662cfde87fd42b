"""The built-in torch networks, their action distributions and their normalisers."""
