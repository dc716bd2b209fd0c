"""The intermediate representation: values, nodes and functions, with their builder."""
