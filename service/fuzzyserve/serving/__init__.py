"""A worker's loaded models, kept in sync with the store."""
