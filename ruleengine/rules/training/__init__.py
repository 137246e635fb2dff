"""Learner-independent steps of rule base training: building, validation, fusion and transfer."""
