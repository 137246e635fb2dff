"""The only code that accesses Redis. It does not depend on the kind of model."""
