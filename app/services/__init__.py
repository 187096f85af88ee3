"""The components behind `Lab`: the owners of its config and devices, and one service for each family of calls.

The docstrings of the methods that `Lab` delegates to are its public documentation, and the source of docs/api.md.
Procedures are imported inside the methods, after the arguments are validated, because importing torch takes seconds.
"""
