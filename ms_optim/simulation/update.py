"""Finding the optimizer's part of a compiled training step."""

from dataclasses import replace

from .collectives import COLLECTIVES
from .operators import writes
from .program import Node, Program

MARK = "gradient_mark."  # with a parameter's name, the Parameter that multiplies its gradient


def has_marks(program: Program) -> bool:
    """Whether the program is that of a `Step`."""
    return any(name.startswith(MARK) for name in program.parameters)


def update_branch(program: Program) -> list[Node]:
    """The nodes of the branch that advances `global_step`, or all if there are no branches."""
    if not program.functions:
        return program.main.nodes
    pending = [(program.main, "global_step")]  # a graph, and its name for that Parameter
    for graph, name in pending:
        for node in graph.nodes:
            if writes(node.kind) and node.inputs[0] == name:
                return graph.nodes
            if node.kind in ("Partial", "Call") and node.inputs[0] in program.functions:
                called = program.functions[node.inputs[0]]
                passed = zip(called.inputs, node.inputs[1:])
                pending += [(called, own) for own, given in passed if given == name]
    raise ValueError("the program has branches, and none of them advances global_step")


def update_nodes(program: Program) -> list[Node]:
    """The nodes that no longer depend on the batch once the gradients are given, in order.

    Each marked gradient is a node of the kind "Gradient".
    """
    marks = {name: name.removeprefix(MARK) for name in program.parameters if name.startswith(MARK)}
    if not marks:
        raise ValueError("the program has no marked gradients; compile a simulation.Step")
    from_batch = set(program.main.inputs)
    from_gradient: set[str] = set()
    after_gradient: set[str] = set()
    nodes, needed = [], set()
    for node in program.main.nodes:
        if node.kind in ("Load", "Cast", "Depend") and node.inputs[0] in marks:
            marks[node.name] = marks[node.inputs[0]]
        elif node.kind == "Mul" and node.inputs[1] in marks:
            node = replace(node, kind="Gradient", inputs=(), value=marks[node.inputs[1]])
        nodes.append(node)
        if node.kind == "Gradient" or not from_gradient.isdisjoint(node.inputs):
            from_gradient.add(node.name)
        if node.name in from_gradient or not after_gradient.isdisjoint(node.inputs + node.after):
            after_gradient.add(node.name)
        if not from_batch.isdisjoint(node.inputs):
            from_batch.add(node.name)
            if writes(node.kind) and node.name in from_gradient:
                raise ValueError(f"{node.scope}: the update reads the batch")
        elif (
            node.name in after_gradient
            or writes(node.kind)
            or (node.kind in COLLECTIVES and "optimizer" in node.scope)
        ):
            needed.add(node.name)
    for node in reversed(nodes):
        if node.name in needed:
            needed.update(node.inputs)
    return [node for node in nodes if node.name in needed]
