# Kimi K3, with each replica across two nodes of 8 GPUs.
# `make overlays` renders the other files from configs/kimi-k3-multi-node.yaml; patch them here.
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
      - {op: replace, path: /spec/resources/requests/storage, value: 2Ti}
