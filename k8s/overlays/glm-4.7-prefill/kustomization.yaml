# GLM-4.7 with KV tiers and a prefill pool, on pods of 4 GPUs with RDMA.
# `make overlays` renders the other files from configs/glm-4.7-prefill.yaml; patch them here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: guiderail
resources:
  - ../../base
  - ../../kv-volume
  - budgets.yaml
  - rayservice.yaml
images:
  - name: guiderail
    newName: registry.example.com/guiderail
patches:
  - target: {kind: PersistentVolumeClaim, name: guiderail-models}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 600Gi}
