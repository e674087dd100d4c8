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
{{- if kindIs "float64" .Values.image.tag }}{{ fail "put image.tag in quotes, or YAML takes it for a number" }}{{ end -}}
image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The chart's own pods go where its taint is, or nothing would take it off. */}}
{{- define "devhook.tolerations" -}}
{{ append (. | default list) (dict "key" "devhook.io/device-fault" "operator" "Exists") | toJson }}
{{- end }}

{{/* The cap on tainted nodes, or nothing if agents may not taint. Once it is turned off, it is 0 while a node has it. */}}
{{- define "devhook.taintCap" -}}
{{- if not (and .Values.taint .Values.monitoring) -}}
{{ fail "--reuse-values leaves out this version's new settings; use --reset-then-reuse-values" }}
{{- else if .Values.taint.enabled -}}
{{ int .Values.taint.maxNodes }}
{{- else if (lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-tainted" (include "devhook.name" .))).data -}}
0
{{- end }}
{{- end }}

{{- define "devhook.monitoring" -}}
name: {{ include "devhook.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{ merge dict .Values.monitoring.labels (include "devhook.labels" . | fromYaml) | toJson }}
{{- end }}
