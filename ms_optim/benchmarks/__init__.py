"""The logic of the `bench-*` commands. Not part of the public API."""
