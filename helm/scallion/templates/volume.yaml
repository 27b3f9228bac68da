{{- if not (or (include "scallion.shared" .) .Values.persistence.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "scallion.name" . }}
  labels:
    {{- include "scallion.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # it has the spend
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size }}}
{{- end }}
