"""Tools that judge the optimizers: a NumPy reference, a fixture network and a comparison of runs.

Only `network` imports MindSpore, so this file imports nothing.
"""
