image:
  # Where you pushed the image that `make image` builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The keys of policy.toml. A node that has a policy of its own under /etc/devhook uses that instead.
# With `enforce: false`, devhook only reports what it would refuse.
policy: {}
# More policy for the nodes that have certain labels. Pools apply over `policy`, in the order of their names.
#   h100:
#     nodeSelector: {pool: h100}
#     policy: {expect: {nvidia: 8}}
pools: {}

# Gives a node with a dead device the taint devhook.io/device-fault:NoSchedule, until it is mended.
taint:
  enabled: false
  # How many nodes may have it at once. It is never more than half of those that have an agent, or else one.
  maxNodes: 3

# A Grafana dashboard, and where the cluster has the Prometheus Operator, a PodMonitor and alert rules.
monitoring:
  enabled: true
  interval: 30s
  # Those by which your Prometheus selects them, such as `release: kube-prometheus-stack`.
  labels: {}
  dashboardLabels:
    grafana_dashboard: "1"

# Where each node keeps its copy of devhook. It must be writable, and not mounted noexec.
hostDirectory: /var/lib/devhook
nriSocket: /var/run/nri/nri.sock
metricsPort: 9479

# Lets the agent use OpenShift's privileged security context constraint.
openshift: false

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# Nodes with devices are usually tainted.
tolerations:
  - operator: Exists
# GKE allows this class only in a namespace that has a ResourceQuota for it. "" means none.
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 10m
    memory: 128Mi
# An agent that hangs is restarted.
livenessProbe:
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
  terminationGracePeriodSeconds: 2
# How many nodes upgrade at a time. Each runs the new agent before it stops the old one.
maxSurge: 10%
podAnnotations:
  # Where the runtime requires the agent, the chart's own pods must be able to start without it.
  tolerate-missing-nri-plugins.noderesource.dev: "true"

# Where the job runs that waits for the agents to clean up. If it tolerated every taint, it could land on a dead node.
uninstallJob:
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
