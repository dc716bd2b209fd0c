"""The meaning of each command: its parameters, slots and shape rule. Commands know no backend.

Each module here is one family of commands. A family's lowerings and its NumPy definitions lie in
the modules of the same name in backends/lowering and backends/reference. The subpackages
`framework` and `geometry` hold shared code and declare no command.
"""
