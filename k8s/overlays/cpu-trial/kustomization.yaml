# A small model on CPUs, for a cluster of one node.
# `make overlays` renders the other files from configs/cpu-trial.yaml; patch them here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: guiderail
resources:
  - ../../base
  - budgets.yaml
  - rayservice.yaml
images:
  - name: guiderail
    newName: registry.example.com/guiderail
patches:
  - target: {kind: PersistentVolumeClaim, name: guiderail-models}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 5Gi}
      - {op: replace, path: /spec/accessModes, value: [ReadWriteOnce]}
