"""Export of a model as one SQL query. A method that supports it registers a `sql_scorer`."""
