apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "scallion.name" . }}
  labels:
    {{- include "scallion.labels" . | nindent 4 }}
data:
  scallion.yaml: |
    {{- include "scallion.config" . | nindent 4 }}
  {{- with .Values.files }}{{ toYaml . | nindent 2 }}{{ end }}
