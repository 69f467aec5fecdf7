# Mounted at each `kv_tiers.directory` in the engines' pods. It must hold their `directory_gb`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: guiderail-kv
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 4Ti
