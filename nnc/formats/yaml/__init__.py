"""Graph files: reads a function from YAML and its weights, and writes one back."""
