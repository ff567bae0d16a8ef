{{- $name := include "cairn.name" . }}
{{- $router := list . "router" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $router | nindent 2 }}
spec:
  replicas: {{ int .Values.router.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "cairn.selector" $router | nindent 6 }}
  template:
    metadata:
      {{- include "cairn.podMetadata" $router | nindent 6 }}
    spec:
      {{- include "cairn.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      # After SIGTERM a router goes on accepting for 5 s, and only then drains.
      terminationGracePeriodSeconds: {{ add .Values.router.drainSeconds 15 }}
      {{- include "cairn.spread" $router | nindent 6 }}
      containers:
        - name: router
          image: {{ include "cairn.image" (list . "control-plane") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python3, -m, cairn_router]
          args:
            - --port=8000
            - --health-port=9090
            - --drain-s={{ int .Values.router.drainSeconds }}
            - --operator-url=http://{{ $name }}-operator:9090
            {{- if not .Values.auth.enabled }}
            - --no-auth
            {{- end }}
          env:
            # Files follow their Secrets, so a new key needs no restart.
            - {name: CAIRN_ADMIN_KEY_FILE, value: /etc/cairn/admin-key/key}
            - {name: CAIRN_METRICS_KEY_FILE, value: /etc/cairn/metrics-key/key}
            {{- with .Values.router.mediaOrigins }}
            - {name: CAIRN_MEDIA_ORIGINS, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with .Values.router.corsOrigins }}
            - {name: CAIRN_CORS_ORIGINS, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with include "cairn.externalRedisEnv" . }}
            {{- . | nindent 12 }}
            {{- else }}
            {{- include "cairn.redisPasswordEnv" . | nindent 12 }}
            - name: CAIRN_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379
            {{- end }}
            {{- with .Values.router.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: health, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.router.resources | nindent 12 }}
          securityContext: {{- include "cairn.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: admin-key, mountPath: /etc/cairn/admin-key, readOnly: true}
            - {name: metrics-key, mountPath: /etc/cairn/metrics-key, readOnly: true}
            - {name: catalog-key, mountPath: /etc/cairn/catalog-key, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: admin-key, secret: {secretName: {{ $name }}-admin-key}}
        - {name: metrics-key, secret: {secretName: {{ $name }}-metrics-key}}
        - {name: catalog-key, secret: {secretName: {{ $name }}-catalog-key}}
---
{{ include "cairn.disruptionBudget" $router }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cairn.labels" $router | nindent 4 }}
  {{- with mergeOverwrite (dict) (.Values.commonAnnotations | default dict) (.Values.router.service.annotations | default dict) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.router.service.type }}
  selector: {{- include "cairn.selector" $router | nindent 4 }}
  ports:
    - name: http
      port: 80
      targetPort: http
      {{- with .Values.router.service.nodePort }}
      {{- if eq $.Values.router.service.type "ClusterIP" }}
      {{- fail "router.service.nodePort needs router.service.type NodePort or LoadBalancer." }}
      {{- end }}
      nodePort: {{ int . }}
      {{- end }}
---
# A Service of its own, so that exposing the endpoint does not expose this port.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $router | nindent 2 }}
spec:
  selector: {{- include "cairn.selector" $router | nindent 4 }}
  ports:
    - {name: health, port: 9090, targetPort: health}
