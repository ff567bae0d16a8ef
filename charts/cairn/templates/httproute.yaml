{{- if .Values.httpRoute.enabled }}
{{- $name := include "cairn.name" . }}
{{- $router := list . "router" }}
{{- if not .Values.httpRoute.parentRefs }}
{{- fail "Set httpRoute.parentRefs to the Gateway that serves the route, as in [{name: public}]." }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $router | nindent 2 }}
spec:
  parentRefs: {{- toYaml .Values.httpRoute.parentRefs | nindent 4 }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $name }}, port: 80}
      # Zero means no limit. Some gateways otherwise end a reply after 15 s.
      timeouts: {request: 0s}
{{- end }}
