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
