"""What the `bench-*` commands measure and report, a module each. Not part of the public API."""
