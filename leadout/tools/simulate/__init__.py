"""`leadout simulate`: the real policies against a traffic trace and a cost profile, with no model."""
