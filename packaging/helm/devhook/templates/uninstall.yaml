{{/*
Helm deletes everything at once, which would take the agents' rights before they had cleaned up.
So this job first deletes the DaemonSet, and waits for its pods to end.
*/}}
{{- define "devhook.uninstall" -}}
name: {{ include "devhook.name" . | trunc 53 }}-uninstall
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "devhook.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- $name := printf "%s-uninstall" (include "devhook.name" . | trunc 53) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "devhook.uninstall" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "devhook.uninstall" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ include "devhook.name" . }}]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "devhook.uninstall" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "devhook.uninstall" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 2
  template:
    metadata:
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.uninstallJob.nodeSelector }}
      tolerations: {{ include "devhook.tolerations" .Values.uninstallJob.tolerations }}
      enableServiceLinks: false
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      containers:
        - name: uninstall
          {{- include "devhook.image" . | nindent 10 }}
          args:
            - agent
            - --retire
            - --daemon-set={{ .Release.Namespace }}/{{ include "devhook.name" . }}
          securityContext:
            runAsNonRoot: true
            {{- if not .Values.openshift }}
            runAsUser: 65534
            {{- end }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
