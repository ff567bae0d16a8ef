{{- $name := include "cairn.name" . }}
{{- $labels := include "cairn.labels" (list . "monitoring") | fromYaml }}
{{- $forPrometheus := merge (dict) .Values.monitoring.labels $labels }}
{{- $monitors := .Values.monitoring.monitors }}
{{- if $monitors.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $forPrometheus | nindent 4 }}
  {{- with $.Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cairn
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [operator, router]}
  podMetricsEndpoints:
    - port: health
      interval: {{ $monitors.interval }}
      authorization:
        credentials: {name: {{ $name }}-metrics-key, key: key}
{{- else if $monitors.workers }}
{{- fail "monitoring.monitors.workers needs monitoring.monitors.enabled." }}
{{- end }}

{{- range $monitors.workers }}
{{- $stem := include "cairn.stem" .name }}
---
# Beside the workers, because a monitor reads Secrets only in its own namespace.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $stem }}-cairn-workers
  namespace: {{ quote .namespace }}
  labels: {{- toYaml $forPrometheus | nindent 4 }}
  {{- with $.Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      serving.cairn.dev/deployment: {{ quote .name }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitors.interval }}
      authorization:
        credentials: {name: {{ $stem }}-cairn-token, key: token}
      # The labels that the routers give a worker.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_annotation_serving_cairn_dev_served_name], targetLabel: model}
        - {sourceLabels: [__meta_kubernetes_pod_label_serving_cairn_dev_role], targetLabel: role}
        - {sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name], separator: /, targetLabel: worker}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $stem }}-cairn-scrapes
  namespace: {{ quote .namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  {{- with $.Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  podSelector:
    matchLabels:
      serving.cairn.dev/deployment: {{ quote .name }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "cairn.prometheusPeer" $ | nindent 8 }}
      ports:
        - {protocol: TCP, port: 8000}
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $groups := list }}
{{- $unknown := .disabled }}
{{- $disabled := .disabled }}
{{- range ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- range .rules }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert $disabled) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- $groups = append $groups (dict "name" .name "rules" $rules) }}
{{- end }}
{{- if $unknown }}
{{- fail (printf "monitoring.alerts.disabled: there is no alert %s." (first $unknown)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- toYaml $forPrometheus | nindent 4 }}
  {{- with $.Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
  {{- with $.Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  cairn.json: |
    {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
