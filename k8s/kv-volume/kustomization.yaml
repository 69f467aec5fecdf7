# An overlay whose config has a `kv_tiers.directory` adds this to its resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - claim.yaml
