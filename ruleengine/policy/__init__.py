"""Decision policies: ordered crisp rules on the caller's fields and the model's probabilities."""
