"""The routes: each turns one caller's convention into a request, a target and a container."""
