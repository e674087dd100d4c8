apiVersion: v2
name: devhook
description: Checks, from inside each pod, the RDMA adapters and GPUs that the cluster allocates
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.25.0-0"
