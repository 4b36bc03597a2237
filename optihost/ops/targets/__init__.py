"""One profile for each reader of an optimized model: the ops and attributes that it takes, and the forms that it wants."""
