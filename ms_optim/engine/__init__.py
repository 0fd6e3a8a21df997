"""What carries any rule out: the plan, state, rates, the graph back end and the matrix stage."""
