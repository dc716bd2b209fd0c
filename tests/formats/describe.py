def describe(graph):
    """Everything about a graph that a file must keep, in a form that compares exactly."""

    def symbol(s):
        return s and (s.name, str(s.spec))

    stored = {s.name: s for s in graph.symbols.values() if s.variable}
    return {
        "inputs": [symbol(s) for s in graph.inputs.values()],
        "states": [
            (symbol(value), symbol(update), initial is not None and initial.numpy().tobytes())
            for value, initial, update in graph.function().states.values()
        ],
        "preprocessing": dict(graph.preprocessing),
        "parameters": list(graph.parameters),
        "values": {
            name: (str(s.spec), s.variable.tensor.numpy().tobytes()) for name, s in stored.items()
        },
        "nodes": [
            (node.operation, [*map(symbol, node.inputs)], [*map(symbol, node.outputs)])
            for node in graph.nodes
        ],
        "outputs": [(name, symbol(s)) for name, s in graph.outputs.items()],
    }
