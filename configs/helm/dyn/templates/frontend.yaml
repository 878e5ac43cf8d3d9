{{- $frontend := .Values.frontend }}
{{- $labels := include "dyn.labels" (list . "frontend") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-frontend
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not (kindIs "invalid" $frontend.replicas) }}
  replicas: {{ $frontend.replicas }}
  {{- end }}
  progressDeadlineSeconds: 3600 # a frontend is ready only once it has a worker
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $frontend.podAnnotations }}
    spec:
      {{- include "dyn.pod" (list . $frontend) | nindent 6 }}
      containers:
        - name: dyn
          image: {{ $frontend.image | quote }}
          args:
            - frontend
            - --host=0.0.0.0
            {{- include "dyn.args" . | nindent 12 }}
            {{- include "dyn.extraArgs" $frontend.args | indent 12 }}
          env:
            {{- include "dyn.env" . | nindent 12 }}
            - name: DYN_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ .Values.secretName | quote }}, key: api-key}
            {{- with $frontend.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 9 # gives the launcher time to restart a frozen frontend
          lifecycle:
            preStop: # waits until the Service stops sending requests to this pod
              exec:
                command: [sleep, "5"]
          resources: {{ toJson $frontend.resources }}
          volumeMounts: {{ toJson $frontend.volumeMounts }}
      volumes: {{ toJson $frontend.volumes }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
