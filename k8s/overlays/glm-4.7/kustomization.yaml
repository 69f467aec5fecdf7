# GLM-4.7 on pods of 4 GPUs.
# `make overlays` renders the other files from configs/glm-4.7.yaml; patch them here.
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
      - {op: replace, path: /spec/resources/requests/storage, value: 600Gi}
