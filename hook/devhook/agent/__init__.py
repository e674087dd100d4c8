"""`devhook agent`: hooks a Kubernetes node's containers, and tells the cluster what the hook finds."""
