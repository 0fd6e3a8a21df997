"""Bridges to other frameworks. Each module imports its framework only when it is used."""
