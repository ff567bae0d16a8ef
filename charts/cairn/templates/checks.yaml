{{- /* Values that would override the chart's own. This renders nothing. */}}
{{- $labels := dict "commonLabels" .Values.commonLabels }}
{{- range list "router" "operator" "redis" }}
{{- $own := get $.Values . | default dict }}
{{- $_ := set $labels (print . ".podLabels") $own.podLabels }}
{{- $component := . }}
{{- range $own.env }}
{{- if regexMatch "^(USER|REDIS_PASSWORD|CAIRN_(REDIS_URL|(ADMIN|METRICS)_KEY_FILE|(MEDIA|CORS)_ORIGINS))$" .name }}
{{- fail (printf "%s.env: the chart sets %s from its other values. Remove it." $component .name) }}
{{- end }}
{{- end }}
{{- end }}

{{- $ours := `^(app\.kubernetes\.io/(name|instance|component|version|managed-by)|pod-template-hash)$` }}
{{- range $value, $given := $labels }}
{{- range $label, $_ := $given }}
{{- if or (regexMatch $ours $label) (hasPrefix "serving.cairn.dev/" $label) (hasPrefix "rbac.authorization.k8s.io/" $label) }}
{{- fail (printf "%s: Cairn sets the label %s, and selectors go by it. Use another key." $value $label) }}
{{- end }}
{{- end }}
{{- end }}
