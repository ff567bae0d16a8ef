{{- if .Values.ingress.enabled }}
{{- $name := include "cairn.name" . }}
{{- $router := list . "router" }}
{{- /* By default a stream is cut after 60 s of silence, which a long prefill exceeds, and a body at 1 MB. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-body-size" "32m"
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cairn.labels" $router | nindent 4 }}
  annotations: {{- mergeOverwrite $annotations (.Values.commonAnnotations | default dict) .Values.ingress.annotations | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecretName }}
  tls:
    - secretName: {{ quote . }}
      {{- with $.Values.ingress.host }}
      hosts: [{{ quote . }}]
      {{- end }}
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
      {{- with .Values.ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
