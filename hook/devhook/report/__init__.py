"""Refusals and warnings, delivered to the person, the journal and `devhook why`."""
