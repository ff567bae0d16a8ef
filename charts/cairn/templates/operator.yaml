{{- $name := include "cairn.name" . }}
{{- $operator := list . "operator" }}
{{- $externalRedis := include "cairn.externalRedisEnv" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $operator | nindent 2 }}
spec:
  replicas: {{ int ((.Values.operator).replicas | default 2) }}
  # Two releases never act at once, and the operator of 0.1.0 takes no Lease.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "cairn.selector" $operator | nindent 6 }}
  template:
    metadata:
      {{- include "cairn.podMetadata" $operator | nindent 6 }}
    spec:
      {{- include "cairn.podSettings" . | nindent 6 }}
      serviceAccountName: {{ $name }}-operator
      {{- include "cairn.spread" $operator | nindent 6 }}
      containers:
        - name: operator
          image: {{ include "cairn.image" (list . "control-plane") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python3, -m, cairn_operator]
          args:
            - --namespace={{ .Release.Namespace }}
            - --health-port=9090
            - --admin-key-secret={{ $name }}-admin-key
            - --metrics-key-secret={{ $name }}-metrics-key
            - --catalog-key-secret={{ $name }}-catalog-key
            - --lease={{ $name }}-operator
            {{- if not $externalRedis }}
            - --redis-secret={{ $name }}-redis
            {{- end }}
            - --worker-image={{ include "cairn.image" (list . "ENGINE") }}
            {{- with omit (.Values.image.digests | default dict) "control-plane" }}
            - {{ print "--worker-digests=" (toJson .) | quote }}
            {{- end }}
            - --control-plane-image={{ include "cairn.image" (list . "control-plane") }}
            - --router-url=http://{{ $name }}.{{ .Release.Namespace }}.svc
            - --image-pull-policy={{ .Values.image.pullPolicy }}
          env:
            # kopf asks for the user's name, which an arbitrary user id does not have.
            - {name: USER, value: cairn}
            {{- with $externalRedis }}
            {{- . | nindent 12 }}
            {{- else }}
            # The operator adds the password, which it makes at its first start.
            - name: CAIRN_REDIS_URL
              value: redis://{{ $name }}-redis:6379
            {{- end }}
            {{- with (.Values.operator).env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: health, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext: {{- include "cairn.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
{{ include "cairn.disruptionBudget" $operator }}
---
# Routers ask it for the catalog while Redis is away.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $operator | nindent 2 }}
spec:
  selector: {{- include "cairn.selector" $operator | nindent 4 }}
  ports:
    - {name: health, port: 9090, targetPort: health}
---
# Its port has no limit on connections, and an operator with no files left revokes no key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $operator | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cairn.selector" $operator | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9090}]
      from:
        - podSelector:
            matchLabels: {{- include "cairn.selector" (list . "router") | nindent 14 }}
        {{- include "cairn.prometheusPeer" . | nindent 8 }}
