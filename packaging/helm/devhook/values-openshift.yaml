openshift: true
nodeSelector:
  node-role.kubernetes.io/worker: ""
