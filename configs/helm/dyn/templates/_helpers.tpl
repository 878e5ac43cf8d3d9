{{/* The labels that select one Deployment's pods. Takes the root context and a component's name. */}}
{{- define "dyn.labels" -}}
app.kubernetes.io/name: dyn
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* The flags that frontends and workers share. Takes the root context. */}}
{{- define "dyn.args" -}}
- {{ printf "--dyn-discovery=%s" (required "Set discovery to your etcd, such as etcd://etcd:2379/dyn." .Values.discovery) | quote }}
- --dyn-drain-timeout={{ int .Values.drainTimeoutSeconds }}
- --dyn-log-format=json
{{- end }}

{{/* The user's own flags. YAML reads 1000000 as a float, which `quote` would print as 1e+06. */}}
{{- define "dyn.extraArgs" -}}
{{- range . }}
- {{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}
{{- end }}

{{/* The secrets that frontends and workers share. Takes the root context. */}}
{{- define "dyn.env" -}}
- name: DYN_LINK_SECRET
  valueFrom:
    secretKeyRef: {name: {{ .Values.secretName | quote }}, key: link-secret}
{{- if contains "@" .Values.discovery }}
- name: DYN_ETCD_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ .Values.secretName | quote }}, key: etcd-password}
{{- end }}
{{- end }}

{{/* The pod settings that frontends and workers share. Takes the root context and their values. */}}
{{- define "dyn.pod" -}}
{{- $root := index . 0 }}
{{- $own := index . 1 -}}
enableServiceLinks: false # a Service named dyn would set variables that begin with DYN_
automountServiceAccountToken: false
# Covers the preStop sleep, the drain and the exit.
terminationGracePeriodSeconds: {{ add $root.Values.drainTimeoutSeconds 30 }}
securityContext:
  fsGroup: 10001 # lets the image's user write to a volume
  fsGroupChangePolicy: OnRootMismatch
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
{{- end }}
