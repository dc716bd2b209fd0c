"""The tools for declaring commands: base classes, parameters, slots, rules and the registry."""
