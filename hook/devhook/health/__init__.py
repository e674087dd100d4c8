"""The condition of the devices: what a look finds, what is remembered, and what a start makes of it."""
