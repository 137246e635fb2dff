"""Records decisions before they are answered."""
