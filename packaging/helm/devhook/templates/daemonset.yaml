apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "devhook.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "devhook.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: &agents
      {{- include "devhook.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: 0
  template:
    metadata:
      labels: *agents
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ include "devhook.tolerations" .Values.tolerations }}
      enableServiceLinks: false
      serviceAccountName: {{ include "devhook.name" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # With these two, the agent enters the host's mount namespace, to see what the hook sees.
      hostPID: true
      containers:
        - name: agent
          {{- include "devhook.image" . | nindent 10 }}
          securityContext:
            privileged: true
            runAsUser: 0
          args:
            - agent
            - --node=$(NODE_NAME)
            - {{ printf "--socket=%s" .Values.nriSocket | quote }}
            - --listen=[$(POD_IP)]:{{ .Values.metricsPort }}
            - {{ printf "--copy-to=%s" .Values.hostDirectory | quote }}
            - {{ printf "--cluster-policy=%s" (toJson (.Values.policy | default dict)) | replace "$" "$$" | quote }}
            - {{ printf "--pools=%s" (toJson (.Values.pools | default dict)) | replace "$" "$$" | quote }}
            {{- with include "devhook.taintCap" . }}
            - --taint={{ . }}
            {{- end }}
            - --daemon-set={{ .Release.Namespace }}/{{ include "devhook.name" . }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # For `kubectl exec`, which lands on the host too.
            - name: PATH
              value: {{ printf "%s/current:/usr/sbin:/usr/bin:/sbin:/bin" .Values.hostDirectory | quote }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metricsPort }}
          # The first start copies the build to the host.
          startupProbe:
            httpGet: {path: /alive, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          {{- with .Values.livenessProbe }}
          livenessProbe: {{ merge (dict "httpGet" (dict "path" "/alive" "port" "metrics")) . | toJson }}
          {{- end }}
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 3
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
