"""Administrative operations on models and their versions."""
