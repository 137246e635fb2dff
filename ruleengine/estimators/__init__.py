"""The scikit-learn interface of the learners and their models."""
