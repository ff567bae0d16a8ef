{{/* Short enough for a Service's or a Deployment's suffix. */}}
{{- define "cairn.name" -}}
{{ ternary .Release.Name (printf "%s-cairn" .Release.Name) (contains "cairn" .Release.Name) | trunc 53 | trimSuffix "-" }}
{{- end }}

{{/* A pod's labels, for (list $ COMPONENT). They hold no version, so an upgrade restarts only what it changes. */}}
{{- define "cairn.selector" -}}
app.kubernetes.io/name: cairn
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "cairn.labels" -}}
{{- $root := first . -}}
{{ include "cairn.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- with $root.Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* An object's labels and annotations, for (list $ COMPONENT). */}}
{{- define "cairn.metadata" -}}
labels: {{- include "cairn.labels" . | nindent 2 }}
{{- with (first .).Values.commonAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A pod's, for (list $ COMPONENT). checks.yaml refuses a label that a selector uses. */}}
{{- define "cairn.podMetadata" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) | default dict -}}
labels: {{- include "cairn.selector" . | nindent 2 }}
{{- with mergeOverwrite (dict) ($values.commonLabels | default dict) ($own.podLabels | default dict) }}
{{- toYaml . | nindent 2 }}
{{- end }}
{{- with $own.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* For (list $ NAME). */}}
{{- define "cairn.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.registry }}/cairn-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- with get ($root.Values.image.digests | default dict) (last .) }}@{{ . }}{{ end }}
{{- end }}

{{- define "cairn.podSettings" -}}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* What the restricted Pod Security level asks of a container, and a read-only root. */}}
{{- define "cairn.restricted" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The variable that names the user's own Redis. Empty when the chart runs one. */}}
{{- define "cairn.externalRedisEnv" -}}
{{- with .Values.redis.external -}}
{{- if and .url .secretName -}}
{{- fail "Set only one of redis.external.url and redis.external.secretName." -}}
{{- else if .url -}}
- name: CAIRN_REDIS_URL
  value: {{ quote .url }}
{{- else if .secretName -}}
- name: CAIRN_REDIS_URL
  valueFrom:
    secretKeyRef: {name: {{ quote .secretName }}, key: {{ quote .secretKey }}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* The operator creates this Secret, and the pods that need it wait until then. */}}
{{- define "cairn.redisPasswordEnv" -}}
- name: REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "cairn.name" . }}-redis, key: password}
{{- end }}

{{/* What the names of a ModelDeployment's objects start with, for its name. The operator shortens it likewise. */}}
{{- define "cairn.stem" -}}
{{ ternary (print (trunc 27 .) (toJson . | sha256sum | trunc 6)) . (gt (len .) 33) }}
{{- end }}

{{/* Whether the chart's Redis has a claim. Left to itself, it gives none to one that runs, which that would empty. */}}
{{- define "cairn.redisPersists" -}}
{{- $given := dig "persistence" "enabled" "auto" .Values.redis -}}
{{- $name := printf "%s-redis" (include "cairn.name" .) -}}
{{- if kindIs "bool" $given -}}
  {{- if $given }}true{{ end -}}
{{- else if lookup "v1" "PersistentVolumeClaim" .Release.Namespace $name -}}
  true
{{- else if not (lookup "apps/v1" "Deployment" .Release.Namespace $name) -}}
  {{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items -}}
    {{- if eq (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .) "true" }}true{{ end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* These two take (list ROOT COMPONENT). */}}
{{- define "cairn.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels: {{- include "cairn.selector" . | nindent 8 }}
{{- end }}

{{- define "cairn.disruptionBudget" -}}
{{- $root := first . -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "cairn.name" $root }}-{{ last . }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- include "cairn.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "cairn.selector" . | nindent 6 }}
{{- end }}

{{/* Prometheus's pods, as a NetworkPolicy admits them. */}}
{{- define "cairn.prometheusPeer" -}}
{{- $prometheus := .Values.monitoring.monitors.prometheus -}}
- namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: {{ quote $prometheus.namespace }}
  podSelector:
    matchLabels: {{- toYaml $prometheus.podLabels | nindent 6 }}
{{- end }}
