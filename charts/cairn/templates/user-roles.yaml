{{- $name := include "cairn.name" . }}
{{- $roles := list . "roles" }}
{{- /* `helm upgrade --reuse-values` brings no default for a new value. */}}
{{- $rbac := .Values.rbac | default dict }}
# Neither role reaches ServedNames, and neither writes a Team or a status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels:
    {{- include "cairn.labels" $roles | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: {{ dig "aggregateToView" true $rbac | quote }}
  {{- with .Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
rules:
  - apiGroups: [serving.cairn.dev]
    resources: [modeldeployments, modeldeployments/scale, modeldeployments/status, teams, teams/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels:
    {{- include "cairn.labels" $roles | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: {{ dig "aggregateToEdit" false $rbac | quote }}
  {{- with .Values.commonAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
rules:
  - apiGroups: [serving.cairn.dev]
    resources: [modeldeployments, modeldeployments/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
