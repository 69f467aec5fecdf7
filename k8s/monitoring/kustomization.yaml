# Where the Prometheus Operator is installed, an overlay adds this to its resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pod-monitor.yaml
