{{- if not (include "cairn.externalRedisEnv" .) }}
{{- $name := include "cairn.name" . }}
{{- $redis := list . "redis" }}
{{- $persists := include "cairn.redisPersists" . }}
{{- if $persists }}
{{- $claim := .Values.redis.persistence | default dict }}
{{- $kept := merge (dict "helm.sh/resource-policy" "keep") (.Values.commonAnnotations | default dict) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-redis
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cairn.labels" $redis | nindent 4 }}
  annotations: {{- toYaml $kept | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $claim.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $claim.size | default "4Gi" | quote }}}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-redis
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $redis | nindent 2 }}
spec:
  # Two at once would each hold part of the records.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "cairn.selector" $redis | nindent 6 }}
  # Nothing here may change with Cairn's version: with no claim, a new pod starts empty.
  template:
    metadata:
      {{- include "cairn.podMetadata" $redis | nindent 6 }}
    spec:
      {{- include "cairn.podSettings" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- if $persists }}
      securityContext: {fsGroup: 999}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ $name }}-redis}
      {{- end }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command:
            - redis-server
            - --requirepass
            - $(REDIS_PASSWORD)
            - --save
            - ""
            - --maxmemory
            - {{ .Values.redis.maxMemory }}
            # What has no expiry, such as the catalog and quotas, is never evicted.
            - --maxmemory-policy
            - volatile-lru
            {{- if $persists }}
            - --appendonly
            - "yes"
            - --dir
            - /data
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- end }}
          env: {{- include "cairn.redisPasswordEnv" . | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext:
            {{- include "cairn.restricted" . | nindent 12 }}
            # The image's own redis user. It starts as root otherwise.
            runAsUser: 999
            runAsGroup: 999
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-redis
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $redis | nindent 2 }}
spec:
  selector: {{- include "cairn.selector" $redis | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-redis
  namespace: {{ .Release.Namespace | quote }}
  {{- include "cairn.metadata" $redis | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "cairn.selector" $redis | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        {{- range list "router" "operator" }}
        - podSelector:
            matchLabels: {{- include "cairn.selector" (list $ .) | nindent 14 }}
        {{- end }}
{{- end }}
