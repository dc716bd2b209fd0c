"""The public Graph, Plan and Trainer: thin layers over the IR, compiler, runtime and formats."""
