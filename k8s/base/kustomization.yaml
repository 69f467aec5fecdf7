apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gcs-redis.yaml
  - grammar-redis.yaml
  - models-volume.yaml
  - network-policy.yaml
