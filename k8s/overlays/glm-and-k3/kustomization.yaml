# An A/B route between GLM-4.7 and Kimi K3, each on nodes with its own `gpu` label.
# `make overlays` renders the other files from configs/glm-and-k3.yaml; patch them here.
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
      - {op: replace, path: /spec/resources/requests/storage, value: 3Ti}
