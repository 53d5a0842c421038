"""CPU knots, and the registry for custom ones."""
