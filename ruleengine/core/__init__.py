"""The protocols and formats that every model kind shares.

A model is a manifest plus a table of entries. The manifest declares the kind, features, classes and
settings. An entry, such as a rule, maps a code (a byte string) to a vector of float64 values. Only
the model's kind interprets entries, so storage and serving work for every kind.

Suggested reading order:

1. `manifest` and `features`: the schema of a model.
2. `model` and `predictions`: the protocols that a model implements, and their results.
3. `changes` and `persistence`: the serialized form of a model, and the model file.
4. `learner` and `registry`: how a model is trained, and how kinds and methods are registered.
"""
