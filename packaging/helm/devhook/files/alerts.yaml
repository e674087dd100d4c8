groups:
  - name: devhook
    rules:
      - alert: DevhookNodeFault
        expr: max by (node) (devhook_node_fault) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has a dead device"
          description: "`kubectl describe node {{ $labels.node }}` names it, under DevhookDeviceFault."
      - alert: DevhookDeviceDegraded
        # One that is broken with no fault of its node is waiting for its driver.
        expr: max by (node, device, state) (devhook_device_state{state!="ok"}) unless on (node) devhook_node_fault == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} is {{ $labels.state }}"
          description: "`devhook doctor` in that node's agent says why."
      - alert: DevhookTaintWithheld
        expr: max by (node) (devhook_node_taint_withheld) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has a dead device, and still gets pods"
          description: As many nodes as the cap allows are tainted. Look for a common cause before you raise it.
      - alert: DevhookTaintLeft
        expr: max by (node) (devhook_node_tainted) == 1 unless on (node) devhook_node_fault == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is tainted, and has no known fault"
          description: Its condition is Unknown, or its agent may no longer take the taint off.
      - alert: DevhookRefusals
        expr: sum by (node, check) (increase(devhook_findings_total{outcome="refused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has refused containers for {{ $labels.check }}"
          description: "`kubectl get events -A --field-selector source=devhook,reason=DeviceRefusal` shows which."
      - alert: DevhookAgentDown
        # During an upgrade a node has two, and one that is ready is enough.
        expr: max by (node) (up{job="devhook"}) unless max by (node) (devhook_agent_ready) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Containers on {{ $labels.node }} start unchecked"
          description: Its agent does not answer, cannot reach the runtime, or has its hook banned. Its log says which.
      - alert: DevhookAgentsMissing
        # A pod that does not run is no target. The count of nodes is kube-state-metrics'.
        expr: >-
          max(kube_daemonset_status_desired_number_scheduled{daemonset=~".*devhook.*"})
          > count(count by (node) (up{job="devhook"})) or max(absent(up{job="devhook"}))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some nodes have no agent, so their containers start unchecked
          description: The DaemonSet's Events, or those of its pods, say why.
      - alert: DevhookContainersUnchecked
        expr: max by (node) (devhook_containers_unchecked) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} cannot check some running containers"
          description: Its log names each, and the cause.
      - alert: DevhookMonitorStopped
        expr: max by (node) (devhook_monitor_running) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nothing watches the devices of {{ $labels.node }}"
          description: A look at them has hung, or cannot be saved. The agent's log or the node's journal says which.
      - alert: DevhookPolicyInvalid
        expr: min by (node) (devhook_policy_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The policy on {{ $labels.node }} has an error"
          description: "`devhook doctor` in that node's agent names it."
