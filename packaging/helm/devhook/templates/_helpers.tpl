{{- define "devhook.name" -}}
{{ .Release.Name }}{{ if not (contains "devhook" .Release.Name) }}-devhook{{ end }}
{{- end }}

{{- define "devhook.selector" -}}
app.kubernetes.io/name: devhook
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "devhook.labels" -}}
{{ include "devhook.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "devhook.image" -}}
{{- $repository := required "set image.repository to where you pushed the image from `make image`" .Values.image.repository -}}
image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What the agent's pods and the uninstall job's have in common. */}}
{{- define "devhook.placement" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
affinity: {{ toJson .Values.affinity }}
tolerations: {{ toJson .Values.tolerations }}
enableServiceLinks: false
{{- end }}
