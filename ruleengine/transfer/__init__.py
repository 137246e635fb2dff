"""Transfer learning: adapts a rule model of any kind to a new domain."""
