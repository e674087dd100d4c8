{{- if (.Values.monitoring).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "devhook.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge dict .Values.monitoring.dashboardLabels (include "devhook.labels" . | fromYaml) | toJson }}
data:
  devhook.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "devhook.monitoring" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "devhook.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: devhook}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # In devhook's metrics these are a device's holder's, and never the agent's own.
        - {action: labeldrop, regex: namespace|pod|container}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "devhook.monitoring" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
