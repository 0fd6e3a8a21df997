"""A simulated Ascend cluster, on MindSpore's stock CPU wheel. docs/simulation.md is the guide.

MindSpore's own compiler partitions a step for each rank. `Cluster` then carries out all ranks'
programs in NumPy, collectives included, and `cost` counts one rank's work from shapes alone. That
checks slicing, shapes, the order of collectives and the numbers, but none of Ascend's kernels.
"""

from .cluster import Cluster
from .collectives import HangError
from .costs import Cost, cost
from .operators import UnknownOperatorError
from .program import Layout, Program
from .ranks import Job, compile_ranks, on_ranks
from .stand_in import StandIn
from .step import Step

__all__ = [
    "Cluster",
    "Cost",
    "HangError",
    "Job",
    "Layout",
    "Program",
    "StandIn",
    "Step",
    "UnknownOperatorError",
    "compile_ranks",
    "cost",
    "on_ranks",
]
