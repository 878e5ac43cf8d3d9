{{- range $name, $overrides := .Values.pools | default (dict "worker" dict) }}
{{- if eq $name "frontend" }}{{ fail "A pool cannot be named frontend. Rename it." }}{{ end }}
{{- $pool := deepCopy $.Values.worker }}
{{- range $key, $value := $overrides }}{{ $_ := set $pool $key $value }}{{ end }}
{{- $resources := deepCopy ($pool.resources | default dict) }}
{{- if $pool.gpus }}{{ $_ := merge $resources (dict "limits" (dict $pool.gpuResource $pool.gpus)) }}{{ end }}
{{- /* An engine on several pods takes one pod from each rank's Deployment. They meet in etcd. */}}
{{- range $rank := until (int $pool.nodes) }}
{{- $component := ternary $name (printf "%s-node-%d" $name $rank) (eq $rank 0) }}
{{- $labels := include "dyn.labels" (list $ $component) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not (kindIs "invalid" $pool.replicas) }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  progressDeadlineSeconds: 3600 # covers the download and --dyn-startup-timeout
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # so a rollout needs no spare GPU
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $pool.podAnnotations }}
    spec:
      {{- include "dyn.pod" (list $ $pool) | nindent 6 }}
      containers:
        - name: dyn
          image: {{ $pool.image | quote }}
          args:
            - worker
            - {{ $pool.model | quote }}
            - --backend={{ $pool.backend }}
            - --dyn-link-port=7000
            {{- with $pool.role }}
            - --dyn-role={{ . }}
            {{- end }}
            {{- if gt (int $pool.nodes) 1 }}
            - --nnodes={{ $pool.nodes }}
            - --node-rank={{ $rank }}
            {{- end }}
            {{- include "dyn.args" $ | nindent 12 }}
            {{- include "dyn.extraArgs" $pool.args | indent 12 }}
          env:
            {{- include "dyn.env" $ | nindent 12 }}
            - name: DYN_LINK_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ $.Values.secretName | quote }}, key: hf-token, optional: true}
            {{- with $pool.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: link, containerPort: 7000}
          # There is no liveness probe: the launcher restarts its workers, and exits if it cannot.
          readinessProbe:
            exec:
              command: [dyn, status]
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /home/dyn/.cache}
            {{- with $pool.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}
        - name: cache
          {{- if $pool.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ $pool.cacheClaim | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $pool.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
{{- end }}
