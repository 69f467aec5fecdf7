# Mounted at /models in every Ray pod: model folders, the hub's cache and vLLM's compiled kernels.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: guiderail-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
