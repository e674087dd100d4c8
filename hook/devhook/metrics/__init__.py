"""Device health and GPU use, for Prometheus."""
