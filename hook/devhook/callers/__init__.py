"""The routes: each turns its own convention into a request, a target and a container for the flow."""
