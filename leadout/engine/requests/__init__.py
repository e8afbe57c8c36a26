"""A request on its way in and its reply on the way out. The Router uses these too, without torch."""
