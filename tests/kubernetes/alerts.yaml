# For `promtool test rules`. Nodes a and c have trouble, and node b has none, or not for long.
rule_files: [../../packaging/helm/devhook/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'devhook_node_fault{node="a"}', values: 1x40}
      - {series: 'devhook_node_fault{node="b"}', values: 0x8 1 1 0x29}
      - {series: 'devhook_node_taint_withheld{node="a"}', values: 1x40}
      - {series: 'devhook_node_taint_withheld{node="b"}', values: 0x40}
      - {series: 'devhook_device_state{node="a", device="mlx5_0", state="broken"}', values: 1x40}
      - {series: 'devhook_device_state{node="c", device="mlx5_0", state="degraded"}', values: 1x40}
      - {series: 'devhook_node_tainted{node="a"}', values: 1x40}
      - {series: 'devhook_node_tainted{node="b"}', values: 0x40}
      - {series: 'devhook_node_tainted{node="c"}', values: 1x40}
      - {series: 'devhook_device_state{node="b", device="mlx5_0", state="ok"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 1m, alertname: DevhookNodeFault}
      - eval_time: 10m
        alertname: DevhookNodeFault
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: a has a dead device
              description: "`kubectl describe node a` names it, under DevhookDeviceFault."
      - eval_time: 10m
        alertname: DevhookTaintWithheld
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: a has a dead device, and still gets pods
              description: As many nodes as the cap allows are tainted. Look for a common cause before you raise it.
      - eval_time: 20m
        alertname: DevhookTaintLeft
        exp_alerts:
          - exp_labels: {node: c, severity: warning}
            exp_annotations:
              summary: c is tainted, and has no known fault
              description: Its condition is Unknown, or its agent may no longer take the taint off.
      - {eval_time: 20m, alertname: DevhookDeviceDegraded}
      - eval_time: 35m
        alertname: DevhookDeviceDegraded
        exp_alerts:
          - exp_labels: {node: c, device: mlx5_0, state: degraded, severity: warning}
            exp_annotations:
              summary: mlx5_0 on c is degraded
              description: "`devhook doctor` in that node's agent says why."
  - interval: 1m
    input_series:
      - {series: 'devhook_findings_total{node="a", check="device-node", outcome="refused"}', values: 0x4 1x30}
      - {series: 'devhook_findings_total{node="b", check="device-node", outcome="refused"}', values: 7x35}
      - {series: 'devhook_findings_total{node="b", check="memlock", outcome="warned"}', values: 0+1x35}
    alert_rule_test:
      - eval_time: 6m
        alertname: DevhookRefusals
        exp_alerts:
          - exp_labels: {node: a, check: device-node, severity: warning}
            exp_annotations:
              summary: a has refused containers for device-node
              description: "`kubectl get events -A --field-selector source=devhook,reason=DeviceRefusal` shows which."
      - {eval_time: 30m, alertname: DevhookRefusals}
  # The agent of a does not answer, and that of c is not ready. b has a second agent, which is starting.
  - interval: 1m
    input_series:
      - {series: 'up{job="devhook", node="a"}', values: 0x10}
      - {series: 'up{job="devhook", node="b", instance="old"}', values: 1x10}
      - {series: 'up{job="devhook", node="b", instance="new"}', values: 0x10}
      - {series: 'devhook_agent_ready{node="b", instance="old"}', values: 1x10}
      - {series: 'up{job="devhook", node="c"}', values: 1x10}
      - {series: 'devhook_agent_ready{node="c"}', values: 0x10}
      - {series: 'up{job="kubelet", node="d"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: DevhookAgentDown}
      - eval_time: 6m
        alertname: DevhookAgentDown
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: Containers on a start unchecked
              description: &down Its agent does not answer, cannot reach the runtime, or has its hook banned. Its log says which.
          - exp_labels: {node: c, severity: warning}
            exp_annotations: {summary: Containers on c start unchecked, description: *down}
  - interval: 1m
    input_series:
      - {series: 'devhook_containers_unchecked{node="a"}', values: 2x15}
      - {series: 'devhook_containers_unchecked{node="b"}', values: 0x10 1x5}
      - {series: 'devhook_monitor_running{node="a"}', values: 0x15}
      - {series: 'devhook_monitor_running{node="b"}', values: 0 1x14}
      - {series: 'devhook_policy_valid{node="a"}', values: 0x15}
      - {series: 'devhook_policy_valid{node="b"}', values: 1x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: DevhookContainersUnchecked
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The agent on a cannot check some running containers
              description: Its log names each, and the cause.
      - eval_time: 12m
        alertname: DevhookMonitorStopped
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: Nothing watches the devices of a
              description: A look at them has hung, or cannot be saved. The agent's log or the node's journal says which.
      - eval_time: 12m
        alertname: DevhookPolicyInvalid
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The policy on a has an error
              description: "`devhook doctor` in that node's agent names it."
  # Both nodes have an agent, then one, and then neither, with no count of nodes.
  - interval: 1m
    input_series:
      - {series: 'kube_daemonset_status_desired_number_scheduled{daemonset="devhook"}', values: 2x40 stale}
      - {series: 'up{job="devhook", node="a"}', values: 1x20 stale}
      - {series: 'up{job="devhook", node="b"}', values: 1x40 stale}
    alert_rule_test:
      - {eval_time: 20m, alertname: DevhookAgentsMissing}
      - eval_time: 40m
        alertname: DevhookAgentsMissing
        exp_alerts: &missing
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some nodes have no agent, so their containers start unchecked
              description: The DaemonSet's Events, or those of its pods, say why.
      - {eval_time: 70m, alertname: DevhookAgentsMissing, exp_alerts: *missing}
