{{- if include "devhook.taintCap" . }}
# The agents list the tainted nodes here, to keep to the cap.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "devhook.name" . }}-tainted
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "devhook.labels" . | nindent 4 }}
{{- end }}
