{{- $name := include "cairn.name" . }}
{{- $operator := list . "operator" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $operator | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-operator
  {{- include "cairn.metadata" $operator | nindent 2 }}
rules:
  - {apiGroups: [serving.cairn.dev], resources: [modeldeployments], verbs: [get, list, watch]}
  - {apiGroups: [serving.cairn.dev], resources: [modeldeployments/status, teams/status], verbs: [patch]}
  # In every namespace, to say so in the status of one that does not count.
  - {apiGroups: [serving.cairn.dev], resources: [teams], verbs: [list, watch]}
  # It gives a free name to the first namespace that uses it. Only the platform's owner can take one away.
  - {apiGroups: [serving.cairn.dev], resources: [servednames], verbs: [list, watch, create]}
  # What a ModelDeployment owns.
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch, create, patch, delete]}
  # What its status and the catalog are derived from. Autoscaling annotates a pod with the cost of its deletion.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # It reads a Secret only by name, and never changes one.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-operator
  {{- include "cairn.metadata" $operator | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-operator, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $operator | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $operator | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-operator, namespace: {{ .Release.Namespace | quote }}}
