{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "scallion.name" . }}
  labels:
    {{- include "scallion.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "scallion.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- with .Values.networkPolicy.trafficFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: admin}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- if .Values.valkey.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "scallion.name" . }}-valkey
  labels:
    {{- include "scallion.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "scallion.valkeySelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: valkey}]
      from:
        - podSelector:
            matchLabels:
              {{- include "scallion.selector" . | nindent 14 }}
{{- end }}
{{- end }}
