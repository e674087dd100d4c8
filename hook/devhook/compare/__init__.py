"""`compare`: nodes against each other."""
