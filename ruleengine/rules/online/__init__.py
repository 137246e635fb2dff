"""Online learning, editing and pagination of a rule base."""
