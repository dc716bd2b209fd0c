"""What commands are declared with: the base classes, parameters, slots, rules and the registry."""
