"""The built-in families, each with the closed forms that make it faster than its PyMC graph."""
